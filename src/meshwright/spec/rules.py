"""The layout rules: the same ones filter the search and check a hand-written layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.layers.interface import SplitLimit
from meshwright.spec.layout import RECOMPUTE, Layout, LayoutKeys


@dataclass(frozen=True)
class Rule:
    """A constraint: a vectorised test of many layouts, and the message for one that fails it."""

    holds: Callable[[Call, Cluster, Any], Any]
    """Given `cost.layouts.Layouts`, it returns a mask over them, or one bool for all."""
    explain: Callable[[Call, Cluster, Layout], str]


def layers_allow(degree: str, *, replicated: bool = False) -> Rule:
    """Return the rule that `degree` obeys the model's `SplitLimit`s with this `replicated`."""

    def splits(call: Call) -> list[SplitLimit]:
        return [s for s in call.model.splits if (s.degree, s.replicated) == (degree, replicated)]

    def suits(split: SplitLimit, ways: Any) -> Any:
        divides = split.count % ways == 0
        return divides | (ways % split.count == 0) if replicated else divides

    def explain(call: Call, _: Cluster, x: Layout) -> str:
        ways = getattr(x, degree)
        return next(split.refusal.format(ways) for split in splits(call) if not suits(split, ways))

    return Rule(
        lambda call, _, x: reduce(and_, (suits(s, getattr(x, degree)) for s in splits(call)), True),
        explain,
    )


def layers_per_chunk(call: Call, x: LayoutKeys[Any, Any]) -> Any:
    """Return the layers in the largest of a pipeline's pp x vpp chunks."""
    return -(-call.model.layers // (x.pp * x.vpp))


def _batch_divides(call: Call, _: Cluster, x: LayoutKeys[Any, Any]) -> Any:
    if call.kind != "train":
        return x.dp <= call.global_batch
    return call.global_batch % (call.minibatches * x.dp * x.micro_batch) == 0


def _explain_batch(call: Call, _: Cluster, x: Layout) -> str:
    if call.kind != "train":
        return f"dp {x.dp} is more than the batch of {call.global_batch} sequences"
    minibatches = f" x {call.minibatches} minibatches" if call.minibatches > 1 else ""
    return (
        f"the batch of {call.global_batch} is no multiple of dp {x.dp} x micro_batch "
        f"{x.micro_batch}{minibatches} = {x.dp * x.micro_batch * call.minibatches}"
    )


POSSIBLE = (
    layers_allow("tp"),
    layers_allow("tp", replicated=True),
    layers_allow("ep"),
    layers_allow("cp"),
    layers_allow("pp"),
    Rule(
        lambda _, __, x: (x.dp * x.tp * x.cp) % x.ep == 0,
        lambda _, __, x: (
            f"ep {x.ep} does not divide dp {x.dp} x tp {x.tp} x cp {x.cp} = {x.dp * x.tp * x.cp}"
        ),
    ),
    Rule(
        lambda call, _, x: (x.cp == 1) | (call.seq_len % (2 * x.cp) == 0),
        lambda call, _, x: f"2 x cp {x.cp} does not divide the sequence length {call.seq_len}",
    ),
    Rule(
        lambda _, __, x: (x.vpp == 1) | (x.pp > 1),
        lambda _, __, x: f"vpp {x.vpp} needs a pipeline, but pp is 1",
    ),
    Rule(
        lambda _, __, x: (x.recompute_layers == 0) | (x.recompute == RECOMPUTE.index("full")),
        lambda _, __, x: f"recompute_layers needs recompute full, not {x.recompute}",
    ),
    Rule(
        lambda call, _, x: x.recompute_layers <= layers_per_chunk(call, x),
        lambda call, _, x: (
            f"recompute_layers {x.recompute_layers} is more than the "
            f"{layers_per_chunk(call, x)} layers of a pipeline chunk"
        ),
    ),
    Rule(_batch_divides, _explain_batch),
    Rule(
        lambda call, _, x: call.kind == "generate" or x.memory_percent == 0,
        lambda call, _, x: f"memory_percent is for generation, and {call.name} does not generate",
    ),
    Rule(
        lambda _, __, x: (x.fsdp_group == 0) | (x.zero > 0),
        lambda _, __, x: f"fsdp_group {x.fsdp_group} has no meaning with zero 0",
    ),
    Rule(
        lambda _, __, x: (x.dp * x.cp) % (x.fsdp_group + (x.fsdp_group == 0)) == 0,
        lambda _, __, x: (
            f"the FSDP group of {x.fsdp_group} does not divide dp {x.dp} x cp {x.cp} = "
            f"{x.dp * x.cp}"
        ),
    ),
    Rule(
        lambda call, _, x: not call.offload_parameters or x.zero == 3,
        lambda _, __, x: f"offload_parameters needs zero 3, not {x.zero}",
    ),
    Rule(
        lambda call, _, x: not call.token_budget or call.token_budget * x.cp >= call.seq_len,
        lambda call, _, x: (
            f"a token budget of {call.token_budget} x cp {x.cp} cannot hold a sequence of "
            f"{call.seq_len} tokens"
        ),
    ),
)
"""The rules that a layout must obey under every engine."""

"""Layout rules that several engines share, and errors for jobs that an engine cannot run."""

from collections.abc import Callable, Collection, Iterable
from math import gcd

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.layouts import Ints, Layouts, Mask
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import Kind, options_of
from meshwright.spec.flow import Call
from meshwright.spec.layers.mlp import Mlp
from meshwright.spec.layout import RECOMPUTE, Layout, Recompute
from meshwright.spec.options import CallOptions
from meshwright.spec.rules import Rule

Conflict = tuple[str, str]
"""What an engine cannot do, and the remedy."""


def cannot(engine: str, what: str, remedy: str = "") -> InputError:
    return InputError(f"the {engine} engine cannot {what}", remedy=remedy)


def refuse_conflicts(engine: str, conflicts: Iterable[Conflict]) -> None:
    """Raise the error for the first conflict, if there is one."""
    for what, remedy in conflicts:
        raise cannot(engine, what, remedy)


def refuse_options(engine: str, call: Call, supported: Collection[str]) -> None:
    """Refuse each option of a call that is switched on, unless it is `supported`."""
    for option in options_of(CallOptions):
        value = getattr(call, option.name)
        left_off = value == option.default or (option.default is None and value is False)
        if option.exported and not left_off and option.name not in supported:
            what = option.name if value is True else f"{option.name} {value}"
            raise cannot(engine, f"apply {what}", "Leave that option out.")


def uses_sliding_window(call: Call) -> bool:
    """Return whether the model has sliding-window layers and the sequence exceeds the window."""
    return call.model.window_layers > 0 and call.seq_len > call.model.window


def micro_batches(call: Call, x: Layout | Layouts) -> Ints:
    """Return how many micro-batches one data-parallel rank runs in an optimizer step."""
    return np.asarray(call.global_batch // (call.minibatches * x.dp * x.micro_batch))


def only(engine: str, key: str, *values: int) -> Rule:
    """Return the rule that the layout's `key` has one of `values`."""
    listing = " or ".join(map(str, values))
    return Rule(
        lambda _, __, x: np.isin(getattr(x, key), values),
        lambda _, __, x: f"{engine} takes {key} {listing}, not {getattr(x, key)}",
    )


def shards_over_all(engine: str) -> Rule:
    return Rule(
        lambda _, __, x: x.fsdp_group == 0,
        lambda _, __, x: f"{engine} has no hybrid sharding, so it takes no fsdp_group",
    )


def recomputes(engine: str, *names: Recompute) -> Rule:
    return Rule(
        lambda _, __, x: np.isin(x.recompute, [RECOMPUTE.index(name) for name in names]),
        lambda _, __, x: f"{engine} takes recompute {' or '.join(names)}, not {x.recompute}",
    )


def when(condition: Callable[[Call, Layouts], Mask | bool], *rules: Rule) -> tuple[Rule, ...]:
    """Return `rules`, applied only to the calls and layouts that meet `condition`."""

    def narrowed(rule: Rule) -> Rule:
        def holds(call: Call, cluster: Cluster, x: Layouts) -> Mask | bool:
            applies = condition(call, x)
            return applies is False or np.logical_not(applies) | rule.holds(call, cluster, x)

        return Rule(holds, rule.explain)

    return tuple(map(narrowed, rules))


def for_kind(kind: Kind, *rules: Rule) -> tuple[Rule, ...]:
    """Return `rules`, applied only to the calls of one kind, such as `train`."""
    return when(lambda call, _: call.kind == kind, *rules)


def offload_needs_zero(engine: str, *stages: int) -> tuple[Rule, ...]:
    rule = only(f"{engine} with an offloaded optimizer", "zero", *stages)
    return when(lambda call, _: call.kind == "train" and call.offload, rule)


def tp_divides(what: str, sizes: Callable[[Call], Iterable[int]]) -> Rule:
    return Rule(
        lambda call, _, x: gcd(*sizes(call)) % x.tp == 0,
        lambda call, _, x: (
            f"tp {x.tp} does not divide {what}, {' and '.join(str(n) for n in sizes(call) if n)}"
        ),
    )


def mlp_widths(call: Call) -> list[int]:
    """Return the widths that tensor parallelism cuts, with 0 for one that the model lacks."""
    model = call.model
    if model.pattern:
        layers = (layer for block in model.blocks for layer in block.layers)
        return sorted({0, *(layer.width for layer in layers if isinstance(layer, Mlp))})
    dense = model.ffn if model.moe_layers < model.layers else 0
    return [dense, model.shared_experts * model.expert_ffn]


def sequence_pieces(x: Layouts | Layout) -> Ints:
    """Return into how many pieces tp and cp cut a sequence. Each rank of cp takes two."""
    return np.asarray(x.tp * np.where(x.cp > 1, 2 * x.cp, 1))


TP_DIVIDES_KV_HEADS = tp_divides("the KV heads", lambda call: [call.model.kv_heads])
TP_DIVIDES_MLP = tp_divides("the MLP's width", mlp_widths)
SEQUENCE_DIVIDES = Rule(
    lambda call, _, x: call.seq_len % sequence_pieces(x) == 0,
    lambda call, _, x: (
        f"sequence parallelism with tp {x.tp} and cp {x.cp} needs a multiple of "
        f"{sequence_pieces(x)} tokens, not {call.seq_len}"
    ),
)
EVEN_STAGES = Rule(
    lambda call, _, x: call.model.layers % (x.pp * x.vpp) == 0,
    lambda call, _, x: (
        f"pp {x.pp} x vpp {x.vpp} = {x.pp * x.vpp} does not divide the {call.model.layers} layers"
    ),
)
PP_DIVIDES_MICRO_BATCHES = Rule(
    lambda call, _, x: micro_batches(call, x) % x.pp == 0,
    lambda call, _, x: (
        f"this schedule needs a multiple of pp {x.pp} micro-batches in a step, "
        f"not {micro_batches(call, x)}"
    ),
)
ULYSSES_DIVIDES_HEADS = Rule(
    lambda call, _, x: (
        (call.model.heads % (x.tp * x.cp) == 0)
        & ((call.model.kv_heads % (x.tp * x.cp) == 0) | ((x.tp * x.cp) % call.model.kv_heads == 0))
    ),
    lambda call, _, x: (
        f"Ulysses cannot spread {call.model.heads} heads and {call.model.kv_heads} KV heads "
        f"over tp {x.tp} x cp {x.cp} GPUs"
    ),
)
EQUAL_NODES = Rule(
    lambda _, cluster, x: (x.gpus < cluster.gpus_per_node) | (x.gpus % cluster.gpus_per_node == 0),
    lambda _, cluster, x: (
        f"{x.gpus} GPUs are neither part of one node nor whole nodes of {cluster.gpus_per_node}"
    ),
)

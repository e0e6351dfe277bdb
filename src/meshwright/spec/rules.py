"""The layout rules: the same ones filter the search and check a hand-written layout."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout, Layouts, Mask


@dataclass(frozen=True)
class Rule:
    """A test over many layouts, and the arithmetic to show for one that fails it."""

    holds: Callable[[Call, Cluster, Layouts], Mask | bool]
    explain: Callable[[Call, Cluster, Layout], str]


def allowed(rules: Iterable[Rule], call: Call, cluster: Cluster, layouts: Layouts) -> Mask:
    mask = np.ones(len(layouts), np.bool_)
    for rule in rules:
        mask &= rule.holds(call, cluster, layouts)
    return mask


def broken(rules: Iterable[Rule], call: Call, cluster: Cluster, layout: Layout) -> list[str]:
    """Return the explanation of each rule that `layout` breaks."""
    one = Layouts.of([layout])
    return [
        rule.explain(call, cluster, layout)
        for rule in rules
        if not np.all(rule.holds(call, cluster, one))
    ]


def _experts_divide(call: Call, _: Cluster, x: Layouts) -> Mask:
    return np.equal(max(call.model.experts, 1) % x.ep, 0)


def explain_experts(call: Call, x: Layout) -> str:
    if not call.model.experts:
        return f"ep {x.ep} spreads experts, and the model has none"
    return f"ep {x.ep} does not divide the model's {call.model.experts} experts"


def _batch_divides(call: Call, _: Cluster, x: Layouts) -> Mask:
    if call.kind != "train":
        return x.dp <= call.global_batch
    return np.equal(call.global_batch % (call.minibatches * x.dp * x.micro_batch), 0)


def _explain_batch(call: Call, _: Cluster, x: Layout) -> str:
    if call.kind != "train":
        return f"dp {x.dp} is more than the batch of {call.global_batch} sequences"
    minibatches = f" x {call.minibatches} minibatches" if call.minibatches > 1 else ""
    return (
        f"the batch of {call.global_batch} is no multiple of dp {x.dp} x micro_batch "
        f"{x.micro_batch}{minibatches} = {x.dp * x.micro_batch * call.minibatches}"
    )


POSSIBLE = (
    Rule(
        lambda call, _, x: call.model.heads % x.tp == 0,
        lambda call, _, x: f"tp {x.tp} does not divide the {call.model.heads} attention heads",
    ),
    Rule(
        lambda call, _, x: (call.model.kv_heads % x.tp == 0) | (x.tp % call.model.kv_heads == 0),
        lambda call, _, x: (
            f"neither of tp {x.tp} and {call.model.kv_heads} KV heads divides the other"
        ),
    ),
    Rule(
        _experts_divide,
        lambda call, _, x: explain_experts(call, x),
    ),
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
    Rule(_batch_divides, _explain_batch),
)
"""What no engine can run without."""

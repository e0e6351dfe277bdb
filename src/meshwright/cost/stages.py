"""How a pipeline divides the layers, and the parameters that each stage's ranks hold."""

from dataclasses import dataclass

import numpy as np

from meshwright.cost.case import Case
from meshwright.cost.columns import Num, pick, some


@dataclass(frozen=True)
class Stage:
    layers: Num
    moe_layers: Num
    first: Num
    """Whether it holds the embeddings and any vision tower."""
    last: Num
    position: Num


@dataclass(frozen=True)
class Held:
    """Parameters on one rank before ZeRO shards them."""

    dense: Num
    routed: Num
    ends: Num
    """Of the dense ones, the embeddings and the output matrix."""
    embedding: Num
    """The larger of those two."""
    layer: Num
    """Of all, those of the largest layer."""
    trained_dense: Num
    trained_routed: Num


def telling_stages(case: Case) -> list[Stage]:
    """Return the stages among which are the slowest and the fullest; the last comes last."""
    s, pp = case.shape, case.degrees.pp
    alone = pp == 1
    if not some(pp > 1):
        return [Stage(s.layers, s.moe_layers, True, True, 0)]
    most, last = _divide_layers(case)
    dense = s.layers - s.moe_layers
    stages = [Stage(most, np.maximum(most - dense, 0), True, alone, 0)]
    if some(dense * s.moe_layers > 0):
        # The dense layers come first, so a later stage has more experts than the first.
        position = np.minimum(np.ceil(dense / most), np.maximum(pp - 2, 0))
        experts = np.clip(most * (position + 1) - dense, 0, most)
        stages.append(Stage(most, experts, position == 0, alone, position))
    return [*stages, Stage(last, np.minimum(last, s.moe_layers), alone, True, pp - 1)]


def _divide_layers(case: Case) -> tuple[Num, Num]:
    """Return the layers of a full stage and of the last, which also computes the logits."""
    s, pp = case.shape, case.degrees.pp
    width = pick(s.experts > 0, s.top_k * s.expert_ffn + s.shared_ffn, s.ffn)
    layer = s.head_weights + s.kv_weights + (s.mlp_inputs + 1) * s.hidden * width
    head = s.hidden * s.outputs / layer
    most = np.ceil(s.layers / pp)
    last = np.maximum(most - np.minimum(most * pp - s.layers, np.ceil(head)), 0)
    if some(case.traits.balanced_stages):
        share = (s.layers + head) / pp
        balanced = (case.traits.balanced_stages > 0) & (pp > 1)
        most = pick(balanced, np.minimum(np.floor(share) + 1, s.layers), most)
        last = pick(balanced, np.maximum(s.layers - np.floor(share * (pp - 1)) - 1, 0), last)
    return most, last


def held_by(case: Case, stage: Stage) -> Held:
    s, x, rank = case.shape, case.degrees, case.work.lora_rank
    matrices = s.mlp_inputs + 1
    attention = case.attention_weights + s.vectors
    layer = attention + matrices * s.hidden * s.ffn / x.tp
    # Tied embeddings are one matrix only where one rank holds both ends.
    output = s.output_weights * stage.last * (1 - s.tied * stage.first)
    ends = (s.embedding * stage.first + output) / x.tp
    embedding = np.maximum(s.embedding * stage.first, s.output_weights * stage.last) / x.tp
    dense_layers = stage.layers - stage.moe_layers
    dense, routed = dense_layers * layer + ends + s.tower_weights * stage.first, 0.0
    if some(s.experts):
        shared = attention + s.hidden * (matrices * s.shared_ffn / x.tp + s.experts)
        experts = s.experts / x.ep * matrices * s.hidden * s.expert_ffn / case.etp
        dense, routed = dense + stage.moe_layers * shared, stage.moe_layers * experts
        layer = pick(s.experts > 0, shared + experts, layer)
    if not some(rank):
        return Held(dense, routed, ends, embedding, layer, dense, routed)
    # An adapter on every matrix has rank x (inputs + outputs) parameters.
    sides = stage.layers * (4 * s.hidden + case.head_width + case.kv_width)
    sides = sides + dense_layers * matrices * (s.hidden + s.ffn / x.tp)
    routed_sides = routed * (1 / s.hidden + case.etp / np.maximum(s.expert_ffn, 1))
    trained = pick(rank > 0, rank * sides, dense), pick(rank > 0, rank * routed_sides, routed)
    return Held(dense, routed, ends, embedding, layer, *trained)


def sharded(case: Case, dense: Num, routed: Num, where: Num) -> Num:
    """Return one rank's share of these parameters, given where ZeRO shards them."""
    share = dense / case.shards(case.replicas)
    if some(case.shape.experts):
        share = share + routed / case.shards(case.expert_replicas)
    return pick(where, share, dense + routed)

"""The bytes that a layer keeps for its backward pass, per token of a micro-batch."""

from dataclasses import dataclass

import numpy as np

from meshwright.cost.case import FULL, SELECTIVE, Case
from meshwright.cost.columns import Num, pick, some

TOWER_ELEMENTS = 16
"""Kept by a layer of a vision tower, per element of its input."""


@dataclass(frozen=True)
class Kept:
    dense: Num
    moe: Num
    working: Num
    """By the layer that is being computed, besides."""


def kept_per_token(case: Case) -> Kept:
    s, x, traits, work = case.shape, case.degrees, case.traits, case.work
    stream = s.hidden / case.stream_split
    # What enters a matrix product is kept in the product's precision.
    entering = pick(case.hardware.fp8 * traits.fp8_storage, 0.5, 1.0)
    attention = _attention_elements(case, entering)
    # Scores, probabilities and a dropout mask; or else a mask in the scores' type.
    scores = pick(traits.flash_attention, traits.masks, 2.5 * s.heads / x.tp) * work.seq_len
    per_width = s.mlp_inputs + entering + traits.saves_activation * (s.mlp_inputs - 1)
    dense = widest = per_width * s.ffn / x.tp
    if some(s.experts):
        copy = s.hidden * case.etp * (entering + traits.eager) + per_width * s.expert_ffn
        moe = (s.top_k * copy + per_width * s.shared_ffn + 4 * s.experts + s.hidden) / x.tp
        widest = np.maximum(moe * (s.experts > 0), dense * (s.layers > s.moe_layers))
    expanded = (s.latent > 0) * (case.kv_width + s.heads * s.qk_dim / x.tp)

    def kept(mlp: Num) -> Num:
        products = 2 * stream + case.head_width + case.kv_width / 2 + mlp / per_width
        light = traits.selective_light * (entering * (2 * stream + mlp / per_width) + expanded)
        selective = pick(traits.selective_products, products, attention + mlp - light)
        stored = pick(x.recompute == SELECTIVE, selective, attention + scores + mlp)
        dropped = (x.recompute == FULL) * traits.recomputed * (stored - stream)
        return (stored - dropped) * (work.size * work.trains)

    rebuilt = pick(x.recompute == FULL, attention + widest, widest * traits.selective_products)
    gradients = np.maximum(widest / 2, scores) + 2 * s.hidden
    backward = (x.recompute > 0) * (rebuilt + scores) + gradients
    working = pick(work.trains, backward, np.maximum(widest, scores) + 4 * s.hidden)
    return Kept(kept(dense), kept(moe) if some(s.experts) else 0.0, working * work.size)


def _attention_elements(case: Case, entering: Num) -> Num:
    """Return what attention keeps besides its scores, with all of the layer's norms."""
    s, traits = case.shape, case.traits
    stream = s.hidden / case.stream_split
    # An eager RMSNorm keeps its input in fp32, and its output before scaling.
    per_norm = pick(traits.eager * (s.mlp_inputs - 1), 1 + 4 / case.work.size, 1.0)
    normed = s.norms * stream + s.qk_norm * (case.head_width + case.kv_width) / 2
    inputs = 2 * entering * pick(traits.regathers, stream, s.hidden)
    keys = pick(traits.repeats_kv, case.head_width, case.kv_width)
    return per_norm * normed + inputs + case.head_width + keys + 2 * s.latent


def tower_bytes(case: Case) -> Num:
    """Return what a vision tower keeps of one sequence's images."""
    s = case.shape
    per_layer = pick(case.degrees.recompute == FULL, 1.0, TOWER_ELEMENTS) * case.work.trains
    return s.tower_inputs * case.work.size * (per_layer * s.tower_layers + TOWER_ELEMENTS)

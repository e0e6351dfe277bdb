"""How wide a call's weights are. Quantised weights stay so, unless the call updates them."""

from dataclasses import dataclass

from meshwright.cost.columns import Num
from meshwright.spec.flow import Call
from meshwright.spec.layers.interface import WHOLE
from meshwright.spec.model import Model
from meshwright.spec.quantisation import Quantisation, named_quantisation


@dataclass(frozen=True)
class Widths:
    """The width of each part's weights, as a share of the call's `itemsize`."""

    dense: Num = 1.0
    routed: Num = 1.0
    head: Num = 1.0
    tower: Num = 1.0


FULL_WIDTH = Widths()


def held_quantisation(call: Call) -> Quantisation | None:
    """Return the quantisation in which a call holds its model, if any."""
    if call.kind == "train" and not call.lora_rank:
        return None
    if call.qlora and not (call.model.quantisation and call.model.quantisation.known):
        return named_quantisation("nf4")
    return call.model.quantisation


def widths_of(call: Call, itemsize: int) -> Widths:
    held = held_quantisation(call)
    if held is None:
        # Serving engines leave the embedding and the head as they are.
        return Widths(1 / itemsize, 1 / itemsize) if call.generates_in == "fp8" else FULL_WIDTH
    head_bits = 0 if call.scalar_head else held.head_bits
    bits = (held.dense_bits, held.expert_bits, head_bits, held.vision_bits)
    return Widths(*(each / (8 * itemsize) or 1.0 for each in bits))


def stored_weights(model: Model, widths: Widths) -> float:
    """Return the number of full-width weights that take as much room as the whole model."""
    blocks = sum(block.repeats * block.parameters for block in model.blocks)
    routed = sum(
        block.repeats * routing.weights
        for block in model.blocks
        for layer in block.layers
        if (routing := layer.shard(WHOLE).routing)
    )
    saved = (1 - widths.dense) * (blocks - routed) + (1 - widths.routed) * routed
    if not model.tied_embeddings:
        saved = saved + (1 - widths.head) * model.head.parameters
    if model.vision:
        saved = saved + (1 - widths.tower) * model.vision.parameters
    return float(model.parameters - saved)

"""How Megatron's pipeline divides a model's layers, and the settings that state the division."""

import re
from itertools import cycle, groupby

import numpy as np

from meshwright.cost.layouts import Ints
from meshwright.cost.stages import critical_stages
from meshwright.engines.shared import rules
from meshwright.engines.shared.table import PlannedCall, fixed, maps, reads
from meshwright.spec.model import Model
from meshwright.spec.rules import Rule

_REPEATED_GROUP = re.compile(r"\(([^)]+)\)\*(\d{1,9})")
VPP = "num-virtual-stages-per-pipeline-rank"
_LAYOUT = "pipeline-model-parallel-layout"
ENDS_COUNT = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")


def _end_layers(layers: int, pp: Ints | int) -> Ints:
    """Return the layers left for the first and the last stage once the middle stages are full."""
    return np.asarray(layers - (pp - 2) * -(-layers // pp))


def end_stages(c: PlannedCall) -> tuple[int, int] | tuple[None, None]:
    """Return the layers of the first and the last stage, where they differ from the others'."""
    layers, pp = c.model.layers, c.layout.pp
    if layers % pp == 0:
        return None, None
    rest = int(_end_layers(layers, pp))
    # The last stage also computes the logits, so it gets as few as can be.
    first = min(-(-layers // pp), rest - 1)
    return first, rest - first


def chunk_layers(model: Model, pp: int, vpp: int, mtp_layers: int = 0) -> list[int]:
    """Return the layers in each of the pp x vpp chunks, in the order in which they run.

    No rank has more than layers / pp, rounded up. The last rank, which has the loss, is relieved
    first. Only the chunks of the embedding and of the loss can be without layers.
    """
    fewest = [vpp - (rank in (0, pp - 1)) for rank in range(pp)]
    held = [-(-model.layers // pp)] * pp
    relieved = int(critical_stages(model, False, pp, False)[-1].depth) - mtp_layers
    held[-1] = max(relieved, model.layers - sum(held[:-1]), fewest[-1])
    for rank in cycle(range(pp)):
        if sum(held) == model.layers:
            break
        held[rank] -= held[rank] > fewest[rank]
    by_rank = [[(layers + vpp - 1 - chunk) // vpp for chunk in range(vpp)] for layers in held]
    if held[0] < -(-model.layers // pp):
        # The embedding's chunk is the one that gives up a layer.
        by_rank[0] = by_rank[0][-1:] + by_rank[0][:-1]
    return [chunks[index] for index in range(vpp) for chunks in by_rank]


def pipeline_layout(layers: list[int], mtp_layers: int = 0) -> str:
    """Spell the chunks as a layout string, such as `Et*3|(t*4|)*6t*3L`."""
    first, *middle, last = ({0: "", 1: "t"}.get(count, f"t*{count}") for count in layers)
    runs = [(chunk, len(list(same))) for chunk, same in groupby(middle)]
    body = "".join(f"({chunk}|)*{count}" if count > 1 else f"{chunk}|" for chunk, count in runs)
    return f"E{first}|{body}{last}{'m' * mtp_layers}L"


def _counts_ends(c: PlannedCall) -> bool:
    """Return whether the user counts embedding and loss as a layer each, and that divides."""
    divides = (c.model.layers + 2) % (c.layout.pp * c.layout.vpp) == 0
    return divides and c.pipelined and all(map(c.setting, ENDS_COUNT))


def _needs_layout(c: PlannedCall) -> bool:
    layers, x = c.model.layers, c.layout
    if layers % (x.pp * x.vpp) == 0 or _counts_ends(c):
        return False
    return x.vpp > 1 or bool(_end_layers(layers, x.pp) < 2)


def _shortened_ends(c: PlannedCall) -> tuple[int | None, int | None]:
    return (None, None) if _needs_layout(c) or _counts_ends(c) else end_stages(c)


def _layout(c: PlannedCall) -> str | None:
    if not _needs_layout(c):
        return None
    mtp_layers = c.call.mtp_layers
    return pipeline_layout(chunk_layers(c.model, c.layout.pp, c.layout.vpp, mtp_layers), mtp_layers)


def _chunks_per_rank(c: PlannedCall) -> int | None:
    """Return the vpp that a user's layout string implies."""
    text, pp = c.setting(_LAYOUT), c.setting("pipeline-model-parallel-size")
    if not (isinstance(text, str) and isinstance(pp, int) and pp > 0):
        return None
    repeats = sum(
        group.count("|") * (int(count) - 1) for group, count in _REPEATED_GROUP.findall(text)
    )
    return max((text.count("|") + 1 + repeats) // pp, 1)


END_RULES = (
    Rule(
        lambda call, _, x: np.where(x.pp == 1, True, _end_layers(call.model.layers, x.pp) >= 2),
        lambda call, _, x: (
            f"{call.model.layers} layers over pp {x.pp}, {-(-call.model.layers // x.pp)} to a "
            "middle stage, leave the first or the last without any"
        ),
    ),
    *rules.when(lambda _, x: x.vpp > 1, rules.EVEN_STAGES, rules.PP_DIVIDES_MICRO_BATCHES),
)
"""The rules where only the first and the last stage can have fewer layers."""
END_ROWS = (
    maps(VPP, "layout.vpp", unset_at=1),
    fixed("decoder-first-pipeline-num-layers", lambda c: end_stages(c)[0]),
    fixed("decoder-last-pipeline-num-layers", lambda c: end_stages(c)[1]),
    *(fixed(name, None) for name in (_LAYOUT, *ENDS_COUNT)),
)
LAYOUT_RULES = (
    Rule(
        lambda call, _, x: (
            (x.pp * x.vpp <= call.model.layers + 2) & (x.vpp <= -(-call.model.layers // x.pp))
        ),
        lambda call, _, x: (
            f"{call.model.layers} layers, the embedding and the loss cannot fill pp {x.pp} x "
            f"vpp {x.vpp} = {x.pp * x.vpp} chunks"
        ),
    ),
    *rules.when(lambda _, x: x.vpp > 1, rules.PP_DIVIDES_MICRO_BATCHES),
)
"""The rules where a layout string can give each chunk its own number of layers."""
LAYOUT_ROWS = (
    maps(VPP, "layout.vpp", unset_at=1, when=lambda c: not _needs_layout(c)),
    fixed(VPP, None, when=_needs_layout),
    fixed(_LAYOUT, _layout),
    reads("layout.vpp", _chunks_per_rank),
    fixed("decoder-first-pipeline-num-layers", lambda c: _shortened_ends(c)[0]),
    fixed("decoder-last-pipeline-num-layers", lambda c: _shortened_ends(c)[1]),
    *(fixed(name, lambda c: _counts_ends(c) or None) for name in ENDS_COUNT),
)

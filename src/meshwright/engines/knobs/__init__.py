"""Knobs: the settings of a user's own job that advice may change, for each engine.

A knob alters time or memory, and leaves the model, the batch, the lengths, the precision and the
algorithm alone. An engine offers only those that the job's own release has.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from meshwright.engines import HUGGING_FACE

if TYPE_CHECKING:
    from meshwright.engines.knobs.base import EngineKnobs

_CLASSES = {
    **dict.fromkeys(HUGGING_FACE, "huggingface:TrainerKnobs"),
    "megatron": "megatron:MegatronKnobs",
    "torchtitan": "torchtitan:TorchtitanKnobs",
    "maxtext": "maxtext:MaxTextKnobs",
    "slime": "slime:SlimeKnobs",
    "verl": "verl:VerlKnobs",
    "areal": "areal:AReaLKnobs",
    "nemo-rl": "nemo_rl:NemoRLKnobs",
}


def find_knobs(engine: str, flow: str) -> type["EngineKnobs"]:
    """Return the class of an engine's knobs. Any other engine has those that its table maps."""
    name = _CLASSES.get(engine, "base:EngineKnobs")
    if engine == "verl" and flow == "sft":
        name = "verl:VerlSftKnobs"
    found: type[EngineKnobs] = resolve_name(f"{__package__}.{name}")
    return found

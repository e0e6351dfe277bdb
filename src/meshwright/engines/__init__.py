"""Engines: what each can execute, its settings for a plan, and a role's command line."""

import re

from meshwright.base.plugins import Plugins
from meshwright.engines.interface import Command, Engine, Export, Role, SettingError

__all__ = ["Command", "Engine", "Export", "Role", "SettingError", "engine_names", "find_engine"]

_EXTERNAL_TRAINING = (
    "megatron",
    "megatron-bridge",
    "deepspeed",
    "torchtitan",
    "maxtext",
    "mindspeed",
)
_EXTERNAL = (*_EXTERNAL_TRAINING, "verl", "slime", "areal", "nemo-rl", "realhf")
_OWN = {"command": "command", "train": "builtin.train", "rl": "builtin.rl", "evolve": "evolve"}
BUILT_IN = {name: f"{__name__}.{module}" for name, module in _OWN.items()}
BUILT_IN |= {name: f"{__name__}.external.{name.replace('-', '_')}" for name in _EXTERNAL}
HUGGING_FACE = ("trainer", "trl", "axolotl", "llamafactory")
BUILT_IN |= {name: f"{__name__}.external.huggingface.{name}" for name in HUGGING_FACE}
_SPELLINGS = {name: name for name in HUGGING_FACE} | {"nemorl": "nemo-rl"}
_SPELLINGS |= {"megatronbridge": "megatron-bridge"}
_SPELLINGS |= dict.fromkeys(("hf", "hftrainer", "huggingface", "transformers"), "trainer")
"""Other names of engines, in lower case and without separators."""

SEARCH_ENGINES = ("evolve",)
"""Their steps are mostly evaluation, which no plan predicts, and they have a report of their own.

This is no attribute of `Engine`, so that a report need not import the engine to find out.
"""

_ENGINES = Plugins("engine", Engine, BUILT_IN)
engine_names = _ENGINES.names


def find_engine(name: str) -> Engine:
    """Return the engine with this name, ours or another package's."""
    return _ENGINES.find(_SPELLINGS.get(re.sub(r"[-_ ]", "", name.lower()), name))


def engine_for_dialect(dialect: str) -> Engine | None:
    """Return the first external engine whose program prints this log dialect, if there is one."""
    engines = (find_engine(name) for name in engine_names() if name not in _OWN)
    return next((engine for engine in engines if (engine.dialect or engine.name) == dialect), None)

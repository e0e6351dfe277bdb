"""Engines: what each can execute, its settings for a plan, and a role's command line."""

from importlib import import_module

from meshwright.base.errors import InputError, unknown
from meshwright.engines.interface import Command, Engine, Export, Role, SettingError

__all__ = ["Command", "Engine", "Export", "Role", "SettingError", "engine_names", "find_engine"]

ENTRY_POINTS = "meshwright.engines"
# Each is a module of this package that holds `ENGINE`.
BUILT_IN = (
    "command",
    "train",
    "rl",
    "evolve",
    "megatron",
    "deepspeed",
    "torchtitan",
    "maxtext",
    "mindspeed",
    "verl",
    "slime",
    "areal",
    "realhf",
)


def engine_names() -> list[str]:
    """Return the names of our engines, then of those that other packages have installed."""
    from importlib.metadata import entry_points

    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def find_engine(name: str) -> Engine:
    """Return an engine, importing no other."""
    if name in BUILT_IN:
        engine: Engine = import_module(f"{__name__}.{name}").ENGINE
        return engine
    return _installed(name)


def _installed(name: str) -> Engine:
    from importlib.metadata import entry_points

    entry = next(iter(entry_points(group=ENTRY_POINTS, name=name)), None)
    if entry is None:
        raise unknown("engine", name, engine_names())
    remedy = f"Its package should point {name!r} at an instance of meshwright.engines.Engine."
    try:
        engine = entry.load()
    except Exception as error:
        raise InputError(
            f"the engine {name!r} ({entry.value}) cannot be loaded: {error!r}", remedy=remedy
        ) from error
    if not isinstance(engine, Engine):
        raise InputError(f"the engine {name!r} ({entry.value}) is no Engine", remedy=remedy)
    return engine

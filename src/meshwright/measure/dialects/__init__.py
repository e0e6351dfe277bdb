"""One file per log dialect. Other packages add theirs as `meshwright.dialects` entry points."""

from functools import cache

from meshwright.base.errors import unknown
from meshwright.base.plugins import Plugins
from meshwright.measure.dialect import Dialect

# Wrappers come before what they wrap: Megatron and the Trainer print DeepSpeed's lines too.
BUILT_IN = (
    "meshwright",
    "megatron",
    "nemo",
    "nanotron",
    "torchtitan",
    "maxtext",
    "verl",
    "slime",
    "areal",
    "nemo-rl",
    "swift",
    "hf-trainer",
    "deepspeed",
)
_ALIASES = {"mindspeed": "megatron", "miles": "slime", "ms-swift": "swift", "trl": "hf-trainer"}
_DIALECTS = Plugins("dialect", Dialect, {n: f"{__name__}.{n.replace('-', '_')}" for n in BUILT_IN})


@cache
def built_in_dialects() -> tuple[Dialect, ...]:
    return tuple(map(_DIALECTS.find, BUILT_IN))


@cache
def plugin_dialects() -> tuple[Dialect, ...]:
    return _DIALECTS.installed()


def find_dialect(name: str) -> Dialect:
    known = {dialect.name: dialect for dialect in (*built_in_dialects(), *plugin_dialects())}
    wanted = _ALIASES.get(name.lower(), name.lower())
    if wanted not in known:
        raise unknown("dialect", name, known)
    return known[wanted]


def choose_dialect(name: str | None, pattern: str | None) -> Dialect | None:
    """Return the dialect that the user gave, or None to have it detected."""
    if pattern:
        from meshwright.measure.dialects.pattern import pattern_dialect

        return pattern_dialect(str(pattern))
    return find_dialect(name) if name else None

"""A dialect made from the user's own regular expression."""

import re
from dataclasses import dataclass

from meshwright.base.errors import InputError, nearest
from meshwright.base.terminal import COLOUR
from meshwright.base.units import GIB, MIB
from meshwright.measure.dialect import NUMBER, ColumnSpan, Dialect, Line, prefix_spans
from meshwright.measure.dialects.common import SAVING

GROUPS = {
    "step": ("step", 1.0),
    "total_steps": ("total_steps", 1.0),
    "step_s": ("step_s", 1.0),
    "step_ms": ("step_s", 1e-3),
    "loss": ("loss", 1.0),
    "reward": ("reward", 1.0),
    "global_batch": ("global_batch", 1.0),
    "tokens": ("tokens", 1.0),
    "samples_per_s": ("samples_per_s", 1.0),
    "tokens_per_s": ("tokens_per_s", 1.0),
    "peak_bytes": ("peak_bytes", 1.0),
    "peak_mib": ("peak_bytes", float(MIB)),
    "peak_gib": ("peak_bytes", float(GIB)),
}
"""The names that a pattern's groups may have, with the column and scale of each."""


@dataclass(frozen=True, eq=False)
class _PatternLine(Line):
    def read(self, text: str) -> dict[str, float] | None:
        # The pattern was written for the text that the user sees.
        return super().read(COLOUR.sub("", text) if "[" in text else text)

    def locate(self, text: str) -> list[ColumnSpan] | None:
        match = re.search(self.begins, text)
        if match is None:
            return None
        spans = [
            ColumnSpan(GROUPS[name][0], *match.span(name), GROUPS[name][1])
            for name, value in match.groupdict().items()
            if re.fullmatch(rf"\s*{NUMBER}[KMGBT]?", value or "")
        ]
        if not spans:
            return None
        return spans + prefix_spans(text[: min(span.start for span in spans)])


def pattern_dialect(pattern: str, marks: tuple[str, ...] = ()) -> Dialect:
    """Return the dialect whose records are the lines that `pattern` matches."""
    example = r"For example: step (?P<step>\d+) took (?P<step_ms>[\d.]+) ms"
    try:
        names = re.compile(pattern).groupindex
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"not a regular expression: {error}", remedy=example) from None
    if not names:
        raise InputError("the pattern has no named group", remedy=example)
    for name in names:
        if name not in GROUPS:
            raise InputError(f"unknown group {name!r} in the pattern", remedy=nearest(name, GROUPS))
    step = _PatternLine("step", marks, begins=pattern)
    return Dialect("pattern", {"step": step, "saving": SAVING})

"""How an engine's log is described: the kinds of line that matter, and the numbers in each.

A line's fields are found by regular expressions that must treat all digits alike. Lines that
differ only in their digits then hold their numbers in the same places, so a large log is read by
locating the fields once per shape.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from meshwright.base.terminal import COLOUR
from meshwright.measure.text import rank_span

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns

NUMBER = r"(?>[-+]?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b))"
SUFFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}
CLOCK = r"(?<![\d:.])(\d\d:\d\d:\d\d(?:[.,]\d+)?)"

_COLOUR_CHARS = 64

NOT_FINITE = math.inf
"""What a printed NaN or infinity is read as. NaN itself stands for a value that is absent."""


@dataclass(frozen=True)
class Field:
    """One way in which a value is printed. A column may have several; the first found is used."""

    column: str
    pattern: str
    """A regular expression. The number is where `#` stands or, without one, the first group."""
    scale: float = 1.0
    total: bool = False
    """Add up every occurrence."""
    columns: Mapping[str, str] | None = None
    """For many values that are printed alike, in place of `column`: the pattern's first group is a
    key, and this gives the column of each key that matters. Values that share one add up."""
    named: bool = False
    """In place of `column`: the pattern's first group is the column's own name."""

    @property
    def prefix(self) -> str:
        """The literal text with which every match begins, as far as that is plain to see."""
        outside_groups = re.sub(r"\((?:[^()]|\([^()]*\))*\)", "", self.pattern)
        literal = re.match(r"""[\w/ :='"-]*(?![?*{])""", self.pattern)
        return literal[0] if literal and "|" not in outside_groups else ""


class ColumnSpan(NamedTuple):
    column: str
    start: int
    end: int
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Line:
    """A kind of line.

    A `step` line is a record. An `extra` adds to the record before it, and a `fact` holds for the
    records after it. A `start` is a fact that also says that the job began, or began again. An
    `end` says that the job has finished, or leaves early on purpose. A `pause` gives the
    `validation_s` or `save_s` that passed before the next record or, if it has no fields, says only
    that a checkpoint was written. An `evaluation` gives figures on held-out data, after its `step`.
    An `aside` serves only the dialect's own `records`.
    """

    role: Literal["step", "extra", "fact", "start", "end", "pause", "evaluation", "aside"]
    marks: tuple[str, ...]
    """Literals, of which the line holds one. Choose rare ones: each line with one is parsed."""
    fields: tuple[Field, ...] = ()
    begins: str = ""
    """A regular expression for the start of the record, after any prefix."""
    ends: str = r"[\s,|]"
    """A regular expression for what follows a number, which shows that it was not cut off."""
    requires: tuple[str, ...] = ("step",)
    """The columns without which a step line does not count."""
    first_step: int = 0
    """Lines with an earlier step are printed during set-up, and are ignored."""
    keep: bool = False
    """Whether to keep the text of the last such lines, for `Log.details`."""
    outside_timer: bool = False
    """For a pause: whether it is certain that the printed step times leave it out."""

    @cached_property
    def _searches(self) -> list[tuple[Field, str, re.Pattern[str]]]:
        def expand(pattern: str) -> str:
            whole = f"({NUMBER}[KMGBT]?)(?={self.ends})" if pattern.endswith("#") else f"({NUMBER})"
            return pattern.replace("#", whole)

        return [(each, each.prefix, re.compile(expand(each.pattern))) for each in self.fields]

    def locate(self, text: str) -> list[ColumnSpan] | None:
        """Return where the numbers stand in `text`, which includes its line end, if it has one."""
        if (bracket := text.rfind("[")) >= 0:
            # Colours mostly stand in the prefix, and searching a long line for them is slow.
            coloured = bracket + _COLOUR_CHARS
            text = COLOUR.sub(lambda match: " " * len(match[0]), text[:coloured]) + text[coloured:]
        starts = [match.start() for match in re.finditer(self.begins, text)] if self.begins else [0]
        end = len(text)
        # Ranks that write at once leave several records on a line, and some of them cut.
        for start in reversed(starts):
            spans = self._fields(text, start, end)
            found = {span.column for span in spans}
            if self.role not in ("step", "aside"):
                return spans if spans or not self.fields else None
            if found.issuperset(self.requires) and (spans or not self.fields):
                return spans + prefix_spans(text[:start])
            end = start
        return None

    def _fields(self, text: str, start: int, end: int) -> list[ColumnSpan]:
        spans: list[ColumnSpan] = []
        found = set()
        for each, prefix, search in self._searches:
            # A plain search for the prefix is several times faster than the pattern's own.
            if each.column in found or (first := text.find(prefix, start, end)) < 0:
                continue
            if each.named:
                matches = search.finditer(text, first, end)
                spans += {x[1]: ColumnSpan(x[1], *x.span(2), each.scale) for x in matches}.values()
                continue
            if each.columns:
                for keyed in search.finditer(text, first, end):
                    if column := each.columns.get(keyed[1]):
                        spans.append(ColumnSpan(column, *keyed.span(2), each.scale))
                continue
            match = search.search(text, first, end)
            while match:
                spans.append(ColumnSpan(each.column, *match.span(1), each.scale))
                found.add(each.column)
                match = search.search(text, match.end(), end) if each.total else None
        return spans

    def read(self, text: str) -> dict[str, float] | None:
        """Return the line's numbers by column, or None if it is not of this kind."""
        spans = self.locate(text)
        if spans is None:
            return None
        values: dict[str, float] = {}
        for column, start, end, scale in spans:
            values[column] = values.get(column, 0.0) + to_number(text[start:end]) * scale
        return values


def prefix_spans(text: str) -> list[ColumnSpan]:
    """Return the rank and the time of day in the text before a record."""
    spans = [ColumnSpan("rank", *span)] if (span := rank_span(text)) else []
    if ":" in text and (clocks := list(re.finditer(CLOCK, text))):
        spans.append(ColumnSpan("clock_s", *clocks[-1].span(1)))
    return spans


def to_number(text: str) -> float:
    """Return the value of `5,856`, `11.5K` or `1:02:03,5` (in seconds)."""
    if text[-1].isdigit() and ":" not in text and "," not in text:
        return value if math.isfinite(value := float(text)) else NOT_FINITE
    if ":" in text:
        parts = reversed(text.replace(",", ".").split(":"))
        return float(sum(float(part) * 60**place for place, part in enumerate(parts)))
    scale = SUFFIXES.get(text[-1], 1.0)
    value = float((text[:-1] if scale > 1 else text).replace(",", "")) * scale
    return value if math.isfinite(value) else NOT_FINITE


@dataclass(frozen=True, eq=False)
class Dialect:
    """The base class of log formats: how to recognise an engine's log, and read its steps."""

    name: str
    lines: Mapping[str, Line]
    """Where a log has several kinds of step line, the first kind is used."""
    records: "Callable[[Mapping[str, Columns]], Columns] | None" = None
    """Makes the records from each kind's rows, where they are not simply the step lines."""
    settings: str = ""
    """A line of the configuration that the engine prints, with its key and value as groups."""
    shape: Mapping[str, str] = field(default_factory=dict)
    """The settings that give the shape of the model and of the job, by our name for each."""
    counts_from: int = 1
    """The number of a job's first step. From 0, a job of `total_steps` ends one step before it."""

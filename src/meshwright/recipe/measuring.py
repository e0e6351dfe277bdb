"""The sections that say how a run is measured: `gate`, `track` and `log`."""

from meshwright.recipe.fields import Many, Pattern, Section


class GateSection(Section):
    baseline: str
    """The run, log or saved baseline to compare with."""


class TrackSection(Section):
    to: Many[str] = ()
    """The trackers to send metrics to."""


class LogSection(Section):
    pattern: Pattern | None = None
    """A regular expression that matches a step's line."""

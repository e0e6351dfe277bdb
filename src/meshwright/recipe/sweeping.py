"""The sections that make many runs of one recipe: `sweep` and `fit`."""

from typing import Any

from meshwright.recipe.fields import Section

Sweep = list[dict[str, Any]] | dict[str, Any]


class FitSection(Section):
    largest: str
    """The key whose largest working value is sought."""
    among: Any
    """The values to try."""

"""A total divided into its parts, for a page: alone, or beside other totals."""

from collections.abc import Mapping
from dataclasses import dataclass

from markupsafe import Markup

from meshwright.base.units import GIB, format_bytes, format_seconds
from meshwright.views.svg import (
    BLUE,
    GREY,
    Box,
    Format,
    Lane,
    box_chart,
    colour,
    percent,
    swatch,
    tag,
)
from meshwright.views.table import Table

Sizes = Mapping[str, float]
"""The size of each part, by the name that the page shows."""


@dataclass(frozen=True)
class Quantity:
    """How sizes are written, and the unit of their axis."""

    show: Format
    unit: str
    unit_size: float = 1


TIME = Quantity(format_seconds, "seconds")
MEMORY = Quantity(format_bytes, "GiB", GIB)


def parts_table(
    heading: str,
    sizes: Sizes,
    quantity: Quantity,
    *,
    whole: float | None = None,
    limit: float | None = None,
    in_turn: bool = True,
    colours: Mapping[str, int] | None = None,
) -> Table:
    """Return a row for each part, with a bar that starts where the one above it ends.

    Unless the parts come `in_turn`, all bars start at zero. Shares are of `whole`, or of the sum.
    """
    sizes = {name: size for name, size in sizes.items() if size > 0}
    total = sum(sizes.values())
    whole = whole or total
    span = max(total if in_turn else whole, 1.02 * (limit or 0), *sizes.values(), 0)
    rows, start = [], 0.0
    for name, size in sizes.items():
        ink = colour(colours[name] if colours else BLUE)
        style = f"left:{percent(start / span)};width:{percent(size / span)};background:{ink}"
        marks = tag("i", style=style)
        if limit:
            marks += tag("u", style=f"left:{percent(limit / span)}")
        share = f"{size / whole:.0%}" if size >= 0.01 * whole else "<1%"
        rows.append((name, quantity.show(size), share, tag("div", marks, class_="track")))
        start += size if in_turn else 0
    header = (heading, quantity.show(whole), "share", "")
    return Table(header, rows) if len(rows) > 1 else Table(header[:3], [row[:3] for row in rows])


def part_colours(totals: Mapping[str, Sizes]) -> dict[str, int]:
    """Return one colour for each part in all totals. Past the palette, the smallest are grey."""
    largest: dict[str, float] = {}
    for sizes in totals.values():
        for name, size in sizes.items():
            largest[name] = max(size, largest.get(name, 0))
    largest = {name: size for name, size in largest.items() if size > 0}
    notable = sorted(largest, key=largest.__getitem__, reverse=True)[:GREY]
    ordered = [name for name in largest if name in notable]
    rest = [name for name in largest if name not in notable]
    return {name: min(index, GREY) for index, name in enumerate(ordered + rest)}


def stacked_bars(
    totals: Mapping[str, Sizes],
    quantity: Quantity,
    *,
    colours: Mapping[str, int] | None = None,
    limit: float | None = None,
    caption: str = "",
) -> Markup:
    """Return a bar for each total. It has a legend, unless `colours` are explained elsewhere."""
    used, lanes = colours or part_colours(totals), []
    for label, sizes in totals.items():
        boxes, end = [], 0.0
        for name, index in used.items():
            if size := sizes.get(name):
                start, end = end, end + size / quantity.unit_size
                boxes.append(Box(name, start, end, index, f"{name}: {quantity.show(size)}"))
        lanes.append(Lane(label, boxes))
    return box_chart(
        lanes,
        x_label=quantity.unit,
        colours=None if colours else used,
        limit=limit / quantity.unit_size if limit else None,
        caption=caption,
    )


def compared_table(totals: Mapping[str, Sizes], quantity: Quantity) -> Table:
    """Return a row for each part and a column for each total. It is the legend of their bars."""
    rows = [
        [
            swatch(index, name),
            *(quantity.show(each[name]) if each.get(name) else "-" for each in totals.values()),
        ]
        for name, index in part_colours(totals).items()
    ]
    return Table(("", *totals), rows)

"""Charts as inline SVG. Every label is escaped, and a line's size does not grow with its data.

Positions along x are percentages and all else is in pixels, so a chart takes the width of any
screen while its text keeps its size. A chart that would show one bar or one point is left out.
"""

import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike, NDArray

from meshwright.views.table import number

PALETTE = (
    "#4f93e6", "#f0a030", "#3fb68b", "#ea6c7c", "#b192ee",
    "#7fd6ea", "#cfc63e", "#b5825e", "#98a1af",
)  # fmt: skip
BLUE, ORANGE, GREEN, RED, PURPLE, CYAN, YELLOW, BROWN, GREY = range(len(PALETTE))
_LEAST_PLOT_PX = {"": 240, "medium": 510, "wide": 860}
"""A plot's least width on the screens that show each of the page's classes of label."""
_CHAR_PX = 7.4
_NARROW_CHARS, _WIDE_CHARS = 42, 110
_BUCKETS = 400
_MAX_MARKERS = 60

Format = Callable[[float], str]
Floats = NDArray[np.float64]


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def tag(name: str, content: str = "", **attributes: object) -> Markup:
    """Return an element. `text_anchor` becomes `text-anchor` and `class_` becomes `class`."""
    pairs = Markup().join(
        Markup(' {}="{}"').format(
            key.rstrip("_").replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else value
        )
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, pairs, content)


def _figure(
    parts: Sequence[Markup], height: float, label: str, key: str, caption: str, kind: str
) -> Markup:
    plot = tag("svg", Markup().join(parts), height=round(height), role="img", aria_label=label)
    below = tag("figcaption", caption) if caption else ""
    return tag("figure", tag("div", plot, class_="plot") + key + below, class_=kind)


def swatch(index: int, name: str, dashed: bool = False) -> Markup:
    """Return a name after a small square, or a dashed line, of its colour."""
    kind = "swatch dashed" if dashed else "swatch"
    return tag("i", class_=kind, style=f"color:{colour(index)}") + name


def legend(colours: Mapping[str, int], dashed: Container[str] = ()) -> Markup:
    items = (tag("span", swatch(index, name, name in dashed)) for name, index in colours.items())
    return tag("div", Markup().join(items), class_="legend")


def percent(share: float) -> str:
    return f"{round(100 * share, 2):g}%"


def ticks(low: float, high: float, count: int = 6) -> list[float]:
    """Return round values between two bounds."""
    rough = (high - low) / count
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class Axis:
    """Maps values to positions, which by default are shares of the plot's width."""

    low: float
    high: float
    start: float = 0
    end: float = 1
    log: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log if self.log else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return float(self.start + min(max(share, 0), 1) * (self.end - self.start))


@dataclass(frozen=True)
class Curve:
    name: str
    x: ArrayLike
    y: ArrayLike
    dashed: bool = False
    colour: int | None = None
    """By default, curves take the palette's colours in order."""


def line_chart(
    lines: Sequence[Curve],
    *,
    x_label: str,
    y_format: Format = number,
    from_zero: bool = False,
    y_max: float | None = None,
    shade_until: float | None = None,
    log_x: bool = False,
    caption: str = "",
) -> Markup:
    """Draw lines whose x ascends. Values past `y_max` stay at the top edge."""
    points = [_thin(np.asarray(line.x, float), np.asarray(line.y, float)) for line in lines]
    if all(len(np.unique(line_x)) < 2 for line_x, _ in points):
        return Markup()
    xs, ys = (np.concatenate(column) for column in zip(*points, strict=True))
    low, high = (0 if from_zero else ys.min()), (y_max or ys.max())
    # Ticks that are closer than this would all be labelled alike.
    pad = max((high - low) * 0.05, abs(high) * 0.003) or 1
    y = Axis(low if from_zero else low - pad, high + pad, 190, 8)
    x = Axis(xs.min(), xs.max(), log=log_x)
    parts = []
    if shade_until is not None:
        size: dict[str, Any] = {"width": percent(x(shade_until)), "height": y.start - y.end}
        parts.append(tag("rect", tag("title", "left out"), y=y.end, class_="shade", **size))
    for value in ticks(y.low, y.high, 5):
        parts.append(tag("line", x2="100%", y1=y(value), y2=y(value), class_="rule"))
        parts.append(tag("text", y_format(value), x=-8, y=y(value) + 4, text_anchor="end"))
    marks = np.unique(xs).tolist() if log_x else ticks(x.low, x.high, 8)
    if not (xs % 1).any():
        marks = [mark for mark in marks if mark % 1 == 0]
    parts += _x_labels(x, marks, y.start + 3, x_label)
    colours = {}
    for index, (line, (line_x, line_y)) in enumerate(zip(lines, points, strict=True)):
        if len(line_x):
            colours[line.name] = index if line.colour is None else line.colour
            ink = colour(colours[line.name])
            parts.append(_polyline(list(map(x, line_x)), list(map(y, line_y)), ink, line.dashed))
            if len(line_x) <= _MAX_MARKERS and not (line.dashed and len(line_x) > 1):
                for at, value in zip(line_x, line_y, strict=True):
                    tip = tag("title", f"{number(at)}: {y_format(value)}")
                    parts.append(tag("circle", tip, cx=percent(x(at)), cy=y(value), r=3, fill=ink))
    dashed = {line.name for line in lines if line.dashed}
    key = legend(colours, dashed) if len(lines) > 1 or dashed else ""
    return _figure(parts, y.start + 43, ", ".join(colours), key, caption, "lines")


def _polyline(shares: Sequence[float], heights: Sequence[float], ink: str, dashed: bool) -> Markup:
    """Return a line in a frame that stretches it, since its points cannot be percentages."""
    path = " ".join(f"{1000 * a:.1f},{b:.1f}" for a, b in zip(shares, heights, strict=True))
    line = tag("polyline", points=path, stroke=ink, stroke_dasharray="6 4" if dashed else "none")
    return tag("svg", line, viewBox="0 0 1000 200", height=200, preserveAspectRatio="none")


def _thin(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Downsample a curve to each bucket's lowest and highest point, so that no spike is lost."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(x) <= 2 * _BUCKETS:
        return x, y
    edges = np.linspace(0, len(x), _BUCKETS + 1).astype(int)
    keep = {0, len(x) - 1}
    for start, end in itertools.pairwise(edges):
        keep |= {start + int(y[start:end].argmin()), start + int(y[start:end].argmax())}
    return x[sorted(keep)], y[sorted(keep)]


def _x_labels(x: Axis, marks: Sequence[float], y: float, label: str) -> list[Markup]:
    """Label the marks, each on the screens that are wide enough to keep it clear of the others."""
    room_px = _CHAR_PX * max((len(number(mark)) for mark in marks), default=0) + 8
    screens: dict[float, str] = {}
    for screen, plot_px in _LEAST_PLOT_PX.items():
        for mark in marks:
            if all(abs(x(mark) - x(other)) * plot_px >= room_px for other in screens):
                screens[mark] = screen
    texts = [
        tag("text", number(mark), x=percent(x(mark)), y=y + 17, class_=f"tick {screen}".strip())
        for mark, screen in screens.items()
    ]
    return [*texts, tag("text", label, x="50%", y=y + 35, class_="tick")]


@dataclass(frozen=True)
class Box:
    """A stretch of the x axis: a task on a timeline, or a part of a bar."""

    label: str
    start: float
    end: float
    colour: int = 0
    tip: str = ""


@dataclass(frozen=True)
class Lane:
    """A bar, or a row of a timeline."""

    label: str
    boxes: Sequence[Box]
    height_px: int = 24


def box_chart(
    lanes: Sequence[Lane],
    *,
    x_label: str,
    colours: Mapping[str, int] | None = None,
    limit: float | None = None,
    caption: str = "",
) -> Markup:
    """Draw bars or a timeline, with a legend of `colours` and a dashed line at `limit`."""
    filled = [lane for lane in lanes if any(box.end > box.start for box in lane.boxes)]
    if len(filled) < 2:
        return Markup()
    high = max(box.end for lane in filled for box in lane.boxes)
    x, parts, bottom = Axis(0, max(high, 1.02 * (limit or 0))), [], 0
    for lane in lanes:
        top = bottom + 23
        bottom = top + lane.height_px
        parts += _lane_label(lane.label, top - 6)
        parts.append(tag("rect", y=top, width="100%", height=lane.height_px, class_="shade"))
        for box in lane.boxes:
            is_crossed = limit is not None and box.start < limit < box.end
            parts += _box(replace(box, label="") if is_crossed else box, x, top, lane.height_px)
        if limit is not None:
            at = percent(x(limit))
            parts.append(tag("line", x1=at, x2=at, y1=top - 3, y2=bottom + 4, class_="limit"))
    parts += _x_labels(x, ticks(0, x.high, 8), bottom + 2, x_label)
    return _figure(parts, bottom + 42, x_label, legend(colours) if colours else "", caption, "bars")


def _lane_label(label: str, y: int) -> list[Markup]:
    def cut(most: int) -> str:
        return (
            label if len(label) <= most else f"{label[: most // 3]}…{label[-2 * most // 3 + 2 :]}"
        )

    if len(label) <= _NARROW_CHARS:
        return [tag("text", label, y=y, class_="lane")]
    return [
        tag("text", cut(_NARROW_CHARS), y=y, class_="lane not-wide"),
        tag("text", cut(_WIDE_CHARS), y=y, class_="lane wide"),
    ]


def _box(box: Box, x: Axis, top: int, height: int) -> list[Markup]:
    """Return a box, with its label on the screens where that fits inside."""
    left, share = percent(x(box.start)), x(box.end) - x(box.start)
    place: dict[str, Any] = {"x": left, "y": top, "width": percent(share), "height": height}
    tip = tag("title", box.tip or box.label)
    parts = [tag("rect", tip, fill=colour(box.colour), class_="box", **place)]
    needed_px = _CHAR_PX * len(box.label) + 10
    screens = [name for name, plot_px in _LEAST_PLOT_PX.items() if share * plot_px >= needed_px]
    if box.label and screens:
        style = f"inside {screens[0]}".strip()
        parts.append(tag("text", box.label, x=left, dx=6, y=top + height // 2 + 4, class_=style))
    return parts

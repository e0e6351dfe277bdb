"""A series: the runs of a sweep or a search, one for each point.

A run's name is a hash of its recipe. Started again, a series therefore finds its own runs, and
needs no list of them that a crash could leave out of date.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import DamagedFile, load_document, write_document
from meshwright.base.launch import Launch
from meshwright.base.rundir import RunDir, runs_root
from meshwright.compile.compiler import Compiled, compile_recipe, run_name
from meshwright.experiments.sweeps.points import (
    Order,
    Points,
    Values,
    on_command_line,
    resolve_point,
)
from meshwright.recipe.findings import Findings, ManyErrors
from meshwright.recipe.load import ParsedRecipe, Resolved, merged
from meshwright.recipe.tree import split_key, to_node, typed
from meshwright.runs.submit import Notice, Submission, render

_FORMAT = "series/1"


@dataclass(frozen=True)
class Point:
    """The recipe with one combination of the swept values, and its run."""

    values: dict[str, Any]
    """The swept values as plain data, without secrets."""
    written: Values
    resolved: Resolved
    run: RunDir
    compiled: Compiled | None = None
    """None for a point that is predicted not to fit."""
    queue: str = ""
    keeper: str = "local"
    refusal: str = ""

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items()) or self.run.id

    @property
    def gpus(self) -> int:
        return sum(map(len, self.compiled.split.spans.values())) if self.compiled else 0

    @property
    def nodes(self) -> int:
        if self.compiled:
            return self.compiled.launch.nodes
        return self.resolved.recipe.cluster.nodes or 1


@dataclass(frozen=True)
class _Stored:
    generation: int
    closed: bool


@dataclass(frozen=True)
class Series:
    name: str
    folder: Path
    """Holds the results. The runs stand beside it."""
    generation: int
    """How often the series was started afresh. It is part of each run's hash."""
    points: list[Point] = field(default_factory=list)
    concurrency: int | None = None
    kind: str = "sweep"
    options: "Options" = field(default_factory=lambda: Options())

    @property
    def is_remote(self) -> bool:
        """Whether it has `cluster.ssh`. Its points are then compiled only for a rehearsal."""
        return any(point.resolved.source.ssh_host() for point in self.points[:1])

    def record(self, *, closed: bool = False) -> None:
        """Store the generation. If it is `closed`, the next start begins a new one."""
        body = asdict(_Stored(self.generation, closed))
        write_document(self.folder / "series.json", _FORMAT, body)


@dataclass(frozen=True)
class Options:
    """How to run a sweep or a search."""

    out: Path | None = None
    """The folder of runs."""
    order: Order | None = None
    concurrency: int | None = None
    fresh: bool = False
    """Leave earlier runs aside and start all points anew."""
    rehearsal: bool = False
    """True for a dry run, in which a tool or device that this machine lacks is not an error."""
    notice: Notice = lambda _: None
    on_series: Callable[[Series], None] = lambda _: None
    """Called once the points are known, before any is submitted."""


def make_series(
    source: ParsedRecipe, points: Points, kind: str, options: Options, fixed: Values | None = None
) -> Series:
    """Compile every point, so that a bad one is refused before any is submitted.

    `fixed` adds to each point without being shown as part of it.
    """
    written = merged([*source.files, source.command_line])
    written.pop("sweep", None)
    digest = _digest(kind, source.path, typed(written), source.args, length=6)
    name = _slug(source.path.stem)
    folder = (options.out or runs_root()).absolute() / f"{name}-{kind}-{digest}"

    def has_runs(generation: int) -> bool:
        series, seen = Series(name, folder, generation), Counter[str]()
        found = (_point(source, each, fixed or {}, series, kind, seen) for each in points.values)
        return any(point.run.path.exists() for point in found)

    earlier = _earlier(folder, has_runs, options.notice)
    generation = earlier.generation + (options.fresh or earlier.closed)
    concurrency = options.concurrency or points.concurrency
    series = Series(name, folder, generation, [], concurrency, kind, options)
    left_to_far_side = bool(source.ssh_host()) and not options.rehearsal
    notices = {
        f"warning: the command line sets {key}, which wins over the sweep's values": None
        for key in dict.fromkeys(key for values in points.values for key in values)
        if on_command_line(source, key)
    }
    seen: Counter[str] = Counter()
    for values in points.values:
        point = _point(source, values, fixed or {}, series, kind, seen)
        series.points.append(point if left_to_far_side else _compiled(point, options.rehearsal))
        if compiled := series.points[-1].compiled:
            notices |= dict.fromkeys(compiled.notices)
    for text in [] if left_to_far_side else list(notices)[:10]:
        options.notice(text)
    if (options.order or points.order) == "largest":
        series.points.sort(key=lambda point: (-point.nodes, -point.gpus))
    options.on_series(series)
    return series


def _earlier(folder: Path, has_runs: Callable[[int], bool], notice: Notice) -> _Stored:
    """Return what the series' last start recorded or, if that is lost, what its runs show."""
    if not folder.exists():
        return _Stored(0, closed=False)
    try:
        return load_document(folder / "series.json", _FORMAT, _Stored)
    except DamagedFile as error:
        notice(f"warning: {error.file}: {error.message}; going on with the newest of its runs")
    generation = 0
    while has_runs(generation + 1):
        generation += 1
    return _Stored(generation, closed=False)


def _point(
    source: ParsedRecipe,
    values: Values,
    fixed: Values,
    series: Series,
    kind: str,
    seen: Counter[str],
) -> Point:
    resolved = resolve_point(source, {**values, **fixed})
    shown = {}
    for key, value in values.items():
        node = to_node(value, resolved.origin())
        shown[key] = typed(resolved.secrets.public(node, split_key(resolved.tree, key)))
    tree = resolved.secrets.redact(ascii(resolved.tree))  # A new token makes no new run.
    identity = _digest(kind, source.path, tree, source.args, series.generation)
    seen[identity] += 1  # The same point twice is a repetition, with a run of its own.
    words = [f"{key.rpartition('.')[2]}{_joint(value)}{value}" for key, value in shown.items()]
    label = _slug("-".join([run_name(resolved)[:30], *([kind] if kind != "sweep" else []), *words]))
    run = RunDir(series.folder.parent / f"{label[:70]}-{_digest(identity, seen[identity])}")
    return Point(shown, values, resolved, run)


def _joint(value: object) -> str:
    return "" if str(value)[:1].isdigit() else "_"


def _compiled(point: Point, rehearsal: bool) -> Point:
    """Compile a point. Bad input is raised; one that only does not fit gets a `refusal`."""
    rendered: list[Submission] = []

    def choose_queue(resolved: Resolved, launch: Launch, findings: Findings) -> None:
        with findings.at(resolved.origin("cluster", "nodes")):
            rendered.append(render(launch, point.run))

    try:
        compiled = compile_recipe(point.resolved, point.run, rehearsal=rehearsal, also=choose_queue)
    except MeshwrightError as error:
        errors = error.errors if isinstance(error, ManyErrors) else [error]
        first = next((each for each in errors if isinstance(each, InputError)), None)
        if first is None:
            return replace(point, refusal=errors[0].message)
        if point.values:
            first.message = f"at the point {point.label}: {first.message}"
        raise first from None
    return replace(point, compiled=compiled, queue=rendered[0].queue, keeper=rendered[0].keeper)


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.") or "run"


def _digest(*parts: object, length: int = 10) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]

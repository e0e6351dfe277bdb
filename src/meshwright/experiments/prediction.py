"""What the cost model expects each candidate of a search to need."""

from collections.abc import Callable, Sequence
from functools import cache
from math import inf

from meshwright.base.errors import MeshwrightError
from meshwright.base.units import parse_bytes
from meshwright.checks.split import split_devices
from meshwright.experiments.boundary import Guide
from meshwright.experiments.points import size_of
from meshwright.recipe.findings import Findings
from meshwright.recipe.load import Resolved
from meshwright.recipe.tree import Node
from meshwright.runs.jobs import main_job, main_role


def make_guide(values: Sequence[Node], resolve: Callable[[Node], Resolved]) -> Guide | None:
    """Return None where neither the cost model nor the device's size can guide the search."""
    first = resolve(values[0])
    role = first.recipe.roles[main_role(first) or ""]
    cap = role.settings.get("memory_cap") if role.engine != "command" else None
    cap_bytes = parse_bytes(str(cap)) if cap else None

    @cache
    def costs(index: int) -> tuple[float, float]:
        return _need_and_room(resolve(values[index]), cap_bytes)

    def need(index: int) -> float:
        """A value that breaks a rule has no layout, so it takes the need of one that follows."""
        ahead = range(index, min(index + 8, len(values)))
        return next((costs(at)[0] for at in ahead if costs(at)[0] < inf), inf)

    if first.recipe.model and need(0) < need(len(values) - 1):
        room = next(costs(at)[1] for at in range(len(values)) if costs(at)[0] < inf)
        return Guide(need, room, trusted=role.engine != "command")
    device = split_devices(first, Findings(), rehearsal=True).stated
    sizes = [size_of(value) or 0.0 for value in values]
    if device and device.vendor != "cpu" and all(sizes):
        return Guide(sizes.__getitem__, device.memory_bytes, trusted=False, in_bytes=False)
    return None


def _need_and_room(resolved: Resolved, cap_bytes: int | None) -> tuple[float, float]:
    """Near the limit the planner takes each call's leanest layout, unless it is a cap's limit."""
    from meshwright.engines import find_engine
    from meshwright.plan.fill import fill_table
    from meshwright.plan.ranking import by_time
    from meshwright.spec.flows import build_flow
    from meshwright.spec.space import Space

    try:
        job, engine, profile = main_job(resolved)
        space = find_engine(engine).space(build_flow(job), job.cluster) if engine else Space()
        table = fill_table(job, space, profile)
    except MeshwrightError:
        return inf, inf
    static = active = 0
    for call in table.calls:
        rows, order = call.rows, by_time(call.rows)
        fitting = order[rows.peak_bytes[order] <= table.memory_bytes]
        row = fitting[0] if cap_bytes and len(fitting) else rows.peak_bytes.argmin()
        static += int(rows.static_bytes[row])
        active = max(active, int(rows.active_bytes[row]))
    return static + active, min(table.memory_bytes, cap_bytes or inf)

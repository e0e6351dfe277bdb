"""A series whose recipe has `cluster.ssh`. The far side runs it, and its runs are mirrored here."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from meshwright.backends.interface import Outage
from meshwright.base.json_types import from_json
from meshwright.base.rundir import RunDir
from meshwright.experiments.sweeps.series import Series
from meshwright.remote.mirror import ask_statuses, reopen
from meshwright.remote.recipes import host_of
from meshwright.remote.requests import deliver
from meshwright.transport.files import pull
from meshwright.transport.session import Unreachable

T = TypeVar("T")


def ask_far_side(series: Series, action: str, result: type[T], **arguments: Any) -> T:
    """Return what `experiments.tasks.perform` gives there, with the paths of this machine."""
    recipes, options = [point.resolved for point in series.points], series.options
    runs: list[RunDir] = []

    def mirror(ids: list[str]) -> None:
        runs.extend(RunDir(delivery.runs / Path(name).name) for name in ids)
        for run in runs:
            if not run.remote.exists():
                delivery.original(run.id).save(run)
            reopen(run)

    with host_of(recipes[0]).session() as far:
        delivery = deliver(far, recipes, series.folder.parent, options.notice)
        chosen = {name: getattr(options, name) for name in ("order", "concurrency", "fresh")}
        request = {
            "out": delivery.far_runs,
            "task": {"kind": series.kind, "action": action, **arguments},
            "options": chosen | {"rehearsal": action != "run"},
        }
        try:
            answer = delivery.call("series", request, notice=options.notice, on_runs=mirror)
        except Unreachable as error:
            remedy = "Jobs in flight go on, and the same command adopts them."
            raise Outage(error.message, remedy=remedy) from None
        with suppress(Unreachable):  # The next command brings them.
            if runs:
                ask_statuses(far, {run: delivery.original(run.id) for run in runs})
        if isinstance(answer, dict) and answer.get("profile"):
            folder = Path(answer["folder"])
            pull(far, f"{delivery.far_runs}/{folder.name}", folder, only=["profile.json"])
    found: T = from_json(result, answer)
    return found

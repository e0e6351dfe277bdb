"""The program that a far side runs for each request of the user's machine.

It reads one JSON request, does what the same command would do there, and prints JSON lines: notices
as they come, and then a result or an error. If the connection breaks, it gets SIGINT.
"""

import json
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from meshwright.agent.heartbeat import kept_fresh
from meshwright.base import shared_fs
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import write_atomic
from meshwright.base.private import remove_orphaned_private
from meshwright.base.rundir import RunDir
from meshwright.runs.state import Status, read_status, read_statuses, tell_of_silent_end

Notice = Callable[[str], None]
Emit = Callable[[dict[str, Any]], None]
_SILENT_S = 30


def _answer(status: Status) -> dict[str, Any]:
    """Return a status, with the logs that showing it needs: each role's first and last."""
    logs = []
    for attempt in status.run.attempts()[-2:]:
        by_role = defaultdict(list)
        for (role, _), log in attempt.logs().items():
            by_role[role].append(str(log.relative_to(status.run.path)))
        logs += [log for each in by_role.values() for log in (each[0], each[-1])]
    if status.failure and status.failure.log:
        logs.append(os.path.relpath(status.failure.log, status.run.path))
    body = asdict(status)
    del body["run"]
    return {"status": body, "ended": status.ended, "exists": status.run.path.exists(), "logs": logs}


def _status(emit: Emit, runs: list[str], followed: bool) -> list[dict[str, Any]]:
    remove_orphaned_private()
    found = [RunDir(Path(path)) for path in runs]
    # Read first, so that a start that ends between the two readings is seen in one of them.
    starting = {run for run in found if _is_starting(run)}
    answers = []
    for status in read_statuses(found):
        if status.state == "created" and status.run in starting:
            status = replace(status, state="unknown", detail="it is being prepared", in_doubt=True)
        elif status.state == "created":
            status = replace(status, detail="its submission did not arrive")
        elif followed:
            tell_of_silent_end(status, _notices(emit))
        answers.append(_answer(status))
    return answers


def _marker(run: RunDir) -> Path:
    return run.path.with_name(f".{run.id}.starting")


def _is_starting(run: RunDir) -> bool:
    return shared_fs.age_s(_marker(run)) < _SILENT_S


def _refuse_while_starting(run: RunDir) -> None:
    if _is_starting(run):
        raise MeshwrightError(f"{run.id} is still being prepared", remedy="Try again in a minute.")


@contextmanager
def _starting(run: RunDir) -> Iterator[None]:
    """Show that a run is being prepared. The server may not yet know that its client is gone."""
    _refuse_while_starting(run)
    write_atomic(marker := _marker(run), "")
    try:
        with kept_fresh(marker):
            yield
    finally:
        marker.unlink(missing_ok=True)


def _start(emit: Emit, recipe: dict[str, Any], run: str) -> dict[str, Any]:
    place = RunDir(Path(run))
    with _starting(place):
        from meshwright.remote.recipes import unpacked
        from meshwright.runs.start import prepare_run
        from meshwright.runs.submit import submit

        if (status := read_status(place)).state != "created":
            return _answer(status)
        notice = _notices(emit)
        compiled = prepare_run(unpacked(recipe).resolve(), place, notice=notice)
        # The hand-over is brief, and one that is broken off leaves doubt about the job.
        signal.signal(signal.SIGINT, lambda *_: None)
        job = submit(compiled.launch, place, secrets=compiled.secrets, detach=True, notice=notice)
    return _answer(job.queued or read_status(place))


def _dry_run(emit: Emit, recipe: dict[str, Any], out: str) -> dict[str, Any]:
    from meshwright.remote.recipes import unpacked
    from meshwright.runs.start import dry_run
    from meshwright.views.launch_text import launch_json, launch_text

    compiled, submission = dry_run(unpacked(recipe).resolve(), out=Path(out))
    for text in compiled.notices:
        emit({"notice": text})
    return {"json": launch_json(compiled, submission), "text": launch_text(compiled, submission)}


def _cancel(_: Emit, run: str, wait_s: float) -> dict[str, Any]:
    from meshwright.runs.control import cancel

    _refuse_while_starting(place := RunDir(Path(run)))
    return _answer(cancel(place, wait_s=wait_s))


def _resume(emit: Emit, run: str, overrides: list[str], new_code: bool) -> dict[str, Any]:
    from meshwright.runs.control import resume

    place, notice = RunDir(Path(run)), _notices(emit)
    if not place.path.exists():
        raise InputError(f"the original of {place.id} is gone", remedy="Start anew with `mw run`.")
    job = resume(place, overrides, new_code=new_code, detach=True, notice=notice)
    return _answer(job.queued or read_status(place)) | {"first_attempt": job.first_attempt}


def _undo(emit: Emit, run: str) -> dict[str, Any]:
    from meshwright.runs.control import undo

    return _answer(undo(RunDir(Path(run)), notice=_notices(emit)))


def _finish(_: Emit, run: str) -> Any:
    from meshwright.views.run_summary import finish_run

    return finish_run(RunDir(Path(run)))


def _series(
    emit: Emit, recipe: dict[str, Any], out: str, task: dict[str, Any], options: dict[str, Any]
) -> Any:
    from meshwright.experiments.sweeps.series import Options, Series
    from meshwright.experiments.tasks import perform
    from meshwright.remote.recipes import unpacked
    from meshwright.views.gate_text import store_verdict

    def announce(series: Series) -> None:
        runs = [point.run for point in series.points if point.compiled]
        emit({"runs": [run.id for run in runs if not chosen.rehearsal or run.path.exists()]})

    chosen = Options(Path(out), notice=_notices(emit), on_series=announce, **options)
    result = perform(unpacked(recipe), chosen, **task)
    verdicts = getattr(result, "verdicts", {})
    while verdicts:
        store_verdict(*verdicts.popitem())
    return result if isinstance(result, int) else asdict(result)


def _notices(emit: Emit) -> Notice:
    return lambda text: emit({"notice": text})


_ACTIONS: dict[str, Callable[..., Any]] = {
    "status": _status,
    "start": _start,
    "dry_run": _dry_run,
    "cancel": _cancel,
    "resume": _resume,
    "undo": _undo,
    "finish": _finish,
    "series": _series,
}


def _enter(request: dict[str, Any]) -> None:
    """Take the user's folder and variables. Jobs find `mw`, and the `python` that was named."""
    arguments, named = request["arguments"], request["python"]
    if cwd := arguments.pop("cwd", ""):
        os.chdir(cwd)
    os.environ.update(arguments.pop("env", {}))
    first = [str((Path.home() / named.removeprefix("~/")).parent)] if "/" in named else []
    os.environ["PATH"] = ":".join([*first, *os.get_exec_path(), str(Path(sys.executable).parent)])


def main() -> None:
    request = json.load(sys.stdin)
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def emit(event: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(event, default=str), file=events, flush=True)

    try:
        try:
            _enter(request)
            emit({"result": _ACTIONS[request["action"]](emit, **request["arguments"])})
        except OSError as error:
            raise MeshwrightError(str(error.strerror or error), file=error.filename) from None
    except MeshwrightError as error:
        from meshwright.remote.host import ERRORS

        kind = next(kind for kind in ERRORS if isinstance(error, kind))
        remedy, error.remedy = error.remedy, ""
        emit({"error": {"kind": kind.__name__, "message": str(error), "remedy": remedy}})
    except ModuleNotFoundError as error:
        from meshwright.remote.far_python import NOT_INSTALLED

        # This environment borrows its parent Python's packages, which their owner may remove.
        Path(sys.prefix, "ready").unlink(missing_ok=True)
        print(error, file=sys.stderr)
        sys.exit(NOT_INSTALLED)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

"""What a far side is asked to do with a recipe or a run. `meshwright.far_side` answers."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote
from typing import Any

from meshwright.backends.interface import Outage, SchedulerError
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.rundir import RunDir, runs_root
from meshwright.recipe.load import Resolved
from meshwright.recipe.stored import as_written
from meshwright.remote.code import machine_id, send_code
from meshwright.remote.far_python import digest
from meshwright.remote.host import Notice, RemoteHost
from meshwright.remote.mirror import Original, StatusBody, reopen, take_status
from meshwright.remote.recipes import far_path, host_of, packed, variables_to_send
from meshwright.transport.session import FarSession, Unreachable


@dataclass(frozen=True)
class Delivery:
    """A recipe whose code has been sent, and the far folder in which its runs are made."""

    host: RemoteHost
    far: FarSession
    code_root: str
    runs: Path
    far_runs: str
    arguments: Mapping[str, Any]

    def original(self, name: str) -> Original:
        return Original(self.host, f"{self.far_runs}/{name}", self.code_root)

    def call(self, action: str, arguments: Mapping[str, Any], **options: Any) -> Any:
        options.setdefault("paths", {self.far_runs: str(self.runs), self.code_root + "/": "/"})
        return self.host.call(self.far, action, {**self.arguments, **arguments}, **options)


def deliver(
    far: FarSession, recipes: Sequence[Resolved], out: Path | None, notice: Notice
) -> Delivery:
    """Send the code of a recipe, or of a sweep's points."""
    host, runs, machine = host_of(recipes[0]), (out or runs_root()).absolute(), machine_id()
    folder = far.real_path(host.folder)
    code_root = f"{folder}/code/{machine}"
    far_runs = f"{folder}/runs/{digest(machine, os.path.realpath(runs))[:8]}"
    root = send_code(far, code_root, recipes, runs, notice)
    arguments = {
        "recipe": packed(recipes[0].source, root, code_root),
        "cwd": far_path(code_root, Path()),
        "env": {k: v for each in recipes for k, v in variables_to_send(each).items()},
    }
    return Delivery(host, far, code_root, runs, far_runs, arguments)


def start_remotely(resolved: Resolved, run: RunDir, notice: Notice) -> StatusBody:
    """Have the far side prepare and submit a run under the id of `run`, its mirror.

    The mirror is made first. Whenever the connection breaks, it can therefore find the job.
    """
    is_new = not run.path.exists()
    with host_of(resolved).session() as far:
        delivery = deliver(far, [resolved], run.path.parent, notice)
        recipe = {"path": str(resolved.source.path), "written": as_written(resolved)}
        original = replace(delivery.original(run.id), recipe=recipe)
        if not is_new:
            original = replace(original, path=Original.of(run).path)
        original.save(run)
        try:
            with _submitting(run):
                answer = delivery.call("start", {"run": original.path}, notice=notice)
                return take_status(far, run, original, answer)
        except MeshwrightError as error:
            if is_new and not isinstance(error, SchedulerError):
                shutil.rmtree(run.path)
            raise


def rehearse_remotely(resolved: Resolved, out: Path | None, notice: Notice) -> tuple[Any, str]:
    """Return a dry run as the far side renders it: its JSON and its text."""
    with host_of(resolved).session() as far:
        delivery = deliver(far, [resolved], out, notice)
        answer = delivery.call("dry_run", {"out": delivery.far_runs}, notice=notice, paths={})
    return answer["json"], answer["text"]


def resume_remotely(
    run: RunDir, resolved: Resolved | None, options: Mapping[str, Any], notice: Notice
) -> tuple[StatusBody, int]:
    """Have the far side resume a run. Return its status, and the first attempt to follow."""
    original = Original.of(run)
    arguments = {**options, "run": original.path, "env": {}, "cwd": ""}
    with original.host.session() as far:
        if resolved:
            arguments["env"] = variables_to_send(resolved) | dict(resolved.secrets.given)
        if resolved and resolved.folder.is_dir():
            # Frozen code runs whatever has become of the checkout.
            with nullcontext() if options["new_code"] else suppress(InputError):
                send_code(far, original.code_root, [resolved], run.path.parent, notice)
                arguments["cwd"] = far_path(original.code_root, Path())
        elif options["new_code"]:
            raise InputError(f"the checkout of {run.id} is not on this machine")
        reopen(run)
        run.remote.touch()  # It is now the latest run.
        with _submitting(run):
            paths = original.paths(run)
            answer = original.host.call(far, "resume", arguments, notice=notice, paths=paths)
            return take_status(far, run, original, answer), answer["first_attempt"]


@contextmanager
def _submitting(run: RunDir) -> Iterator[None]:
    try:
        try:
            yield
        except Unreachable as error:
            raise Outage(
                error.message,
                remedy="The job may have been taken all the same. "
                f"`mw resume {quote(str(run.path))}` finds it, or submits it if it is not there.",
            ) from None
    except SchedulerError as error:
        error.run = run
        raise

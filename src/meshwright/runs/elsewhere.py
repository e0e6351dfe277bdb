"""Runs with `cluster.ssh`. The `remote` package is imported only once one is met."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from meshwright.base.errors import InputError
from meshwright.base.rundir import RunDir
from meshwright.runs.record import read_record
from meshwright.runs.state import Status, read_status, status_from
from meshwright.runs.submit import Notice, SubmittedJob

if TYPE_CHECKING:
    from meshwright.recipe.load import ParsedRecipe, Resolved


def with_its_variables(source: ParsedRecipe, *, login: bool = True) -> ParsedRecipe:
    """Return a recipe whose `${env:NAME}` can also read the variables of its far side."""
    if not (host := source.ssh_host()):
        return source
    from meshwright.remote.recipes import with_far_variables

    return with_far_variables(source, host, login=login)


def start_elsewhere(resolved: Resolved, run: RunDir, notice: Notice) -> SubmittedJob:
    from meshwright.remote.requests import start_remotely

    if (source := with_its_variables(resolved.source)) is not resolved.source:
        resolved = source.resolve()
    return _job(status_from(run, start_remotely(resolved, run, notice)), 1)


def resume_elsewhere(
    run: RunDir, overrides: Sequence[str], new_code: bool, notice: Notice
) -> SubmittedJob:
    """Resume a mirrored run. One whose submission never arrived is sent now, under the same id."""
    from meshwright.backends.interface import Outage
    from meshwright.recipe.stored import stored_recipe
    from meshwright.remote.mirror import Original
    from meshwright.remote.requests import resume_remotely

    status, original = read_status(run), Original.of(run)
    if status.unreachable or (status.in_doubt and not run.recipe.exists()):
        raise Outage(f"nothing was submitted, since the run's state is unknown: {status.detail}")
    if status.state == "created" and not run.submissions() and original.recipe:
        return start_elsewhere(stored_recipe(original.recipe, overrides), run, notice)
    resolved = None
    with suppress(InputError):  # The far side says what is wrong, or has what we lack.
        resolved = stored_recipe(read_record(run), overrides)
    options = {"overrides": overrides, "new_code": new_code}
    body, first_attempt = resume_remotely(run, resolved, options, notice)
    return _job(status_from(run, body), first_attempt)


def _job(status: Status, first_attempt: int) -> SubmittedJob:
    return SubmittedJob(status.run, first_attempt, queued=status)

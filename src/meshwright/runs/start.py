"""From a recipe to a job: preflight, assets, frozen code, the run directory, submission."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.assets.provenance import record_code
from meshwright.assets.staged import Staged
from meshwright.base.files import write_atomic
from meshwright.base.launch import Launch
from meshwright.base.rundir import RunDir
from meshwright.checks.preflight import command_environment
from meshwright.recipe.findings import Findings
from meshwright.recipe.load import Resolved, load_recipe
from meshwright.runs.compile import Compiled, compile_recipe, run_name, run_values
from meshwright.runs.jobs import size_values
from meshwright.runs.record import read_record, recorded_source, write_record
from meshwright.runs.submit import Job, Notice, Submission, render, submit

if TYPE_CHECKING:
    from meshwright.assets.snapshot import Snapshot, Survey
    from meshwright.runs.state import Status


def _silent(_: str) -> None:
    pass


def run_recipe(
    path: str | Path, overrides: Sequence[str] = (), *, out: Path | None = None, **options: Any
) -> Status:
    """Run a recipe to its end. The other options are those of `read_recipe`."""
    from meshwright.runs.follow import follow

    return follow(start_run(load_recipe(path, overrides, **options), out=out))


def start_run(
    resolved: Resolved, *, out: Path | None = None, detach: bool = False, notice: Notice = _silent
) -> Job:
    """Make a new run in `out`, and submit it."""
    compiled = prepare_run(resolved, RunDir.fresh(run_name(resolved), out), notice=notice)
    return submit(
        compiled.launch, compiled.run, secrets=compiled.secrets, detach=detach, notice=notice
    )


def dry_run(resolved: Resolved, *, out: Path | None = None) -> tuple[Compiled, Submission]:
    """Return what would be submitted. No check command runs, and no asset is staged."""
    run = RunDir.fresh(run_name(resolved), out)
    compiled = compile_recipe(resolved, run, rehearsal=True, also=_check_queue)
    return compiled, render(compiled.launch, compiled.run)


def prepare_run(
    resolved: Resolved, run: RunDir, *, notice: Notice = _silent, code: Snapshot | None = None
) -> Compiled:
    """Do all that comes before `submit`, cheapest first, and write the run's directory.

    The points of a sweep share their `code`: give each the first one's. A run directory that was
    prepared and never submitted may be prepared again.
    """
    surveys: list[Survey] = []

    def before_staging(filled: Resolved, launch: Launch, findings: Findings) -> None:
        _check_queue(filled, launch, findings)
        if code is None and _wants_snapshot(filled):
            from meshwright.assets.snapshot import survey_code

            with findings.at():
                surveys.append(survey_code(filled, run.path.parent))
        _run_checks(early, filled, launch, findings)

    here = {n: c for n, c in resolved.recipe.checks.items() if c.where == "here"}
    late = [name for name, check in here.items() if any("\0assets." in x for x in check.run)]
    early = [name for name in here if name not in late]
    compiled = compile_recipe(resolved, run, also=before_staging)
    assets: Mapping[str, Staged] = {}
    if resolved.recipe.assets:
        assets = _stage(resolved, compiled, notice)
        compiled = compile_recipe(resolved, run, assets=assets, also=partial(_run_checks, late))
    for text in compiled.notices:
        notice(text)
    made = not run.path.exists()
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        if wanted := code or next(iter(surveys), None):
            code = _freeze(compiled, wanted, notice)
            compiled = compiled.frozen(code)
        state = record_code(resolved, run.path / "code.diff")
        _write(compiled, {**(state or {}), **(code.as_json() if code else {})} or None)
    except BaseException:
        if made:
            shutil.rmtree(run.path, ignore_errors=True)
        raise
    return compiled


def recompile(
    run: RunDir, overrides: Sequence[str] = (), *, notice: Notice = _silent
) -> tuple[Launch, Mapping[str, str]]:
    """Compile a run again from its record, with its own code and assets, and rewrite its files."""
    record = read_record(run)
    resolved = recorded_source(record, overrides).resolve()
    compiled = compile_recipe(resolved, run, also=_check_queue)
    if resolved.recipe.assets:
        changed = {
            item.split(".")[1].partition("=")[0] for item in overrides if item.startswith("assets.")
        }
        kept = {n: Staged.from_json(a) for n, a in record["assets"].items() if n not in changed}
        compiled = compile_recipe(resolved, run, assets=_stage(resolved, compiled, notice, kept))
    if (code := record["code"]) and "snapshot" in code:
        from meshwright.assets.snapshot import Snapshot

        compiled = compiled.frozen(Snapshot.from_json(code))
    for text in compiled.notices:
        notice(text)
    _write(compiled, code)
    return compiled.launch, compiled.secrets


def restore_assets(run: RunDir, *, notice: Notice = _silent) -> None:
    """Before a run resumes, keep its assets from pruning, and fetch again those that are gone."""
    record = read_record(run) if run.recipe.exists() else {"assets": {}}
    if kept := {name: Staged.from_json(body) for name, body in record["assets"].items()}:
        resolved = recorded_source(record, ()).resolve()
        _stage(resolved, compile_recipe(resolved, run, rehearsal=True), notice, kept)


def _check_queue(resolved: Resolved, launch: Launch, findings: Findings) -> None:
    if launch.roles:
        with findings.at(resolved.origin("cluster")):
            render(launch, RunDir.fresh(launch.name))


def _run_checks(
    names: Sequence[str], resolved: Resolved, launch: Launch, findings: Findings
) -> None:
    if names:
        from meshwright.checks.commands import run_checks

        run_checks(resolved, launch, names, findings)


def _wants_snapshot(resolved: Resolved) -> bool:
    wanted = resolved.recipe.code.snapshot
    return resolved.recipe.cluster.backend != "local" if wanted is None else wanted


def _stage(
    resolved: Resolved, compiled: Compiled, notice: Notice, kept: Mapping[str, Staged] | None = None
) -> dict[str, Staged]:
    from meshwright.assets.staging import Stager

    resolved = resolved.filled(run_values(compiled.run) | size_values(resolved, compiled.split))
    environment = partial(command_environment, resolved, compiled.launch)
    return Stager(resolved, compiled.run.path, notice, environment, pinned=kept or {}).all()


def _freeze(compiled: Compiled, code: Survey | Snapshot, notice: Notice) -> Snapshot:
    from meshwright.assets.snapshot import Snapshot, freeze, link_named_paths

    if isinstance(code, Snapshot):
        link_named_paths(code, compiled.resolved, notice)
        return code
    shutil.rmtree(compiled.run.path / "code", ignore_errors=True)
    return freeze(code, compiled.resolved, compiled.run.path / "code", notice)


def _write(compiled: Compiled, code: dict[str, Any] | None) -> None:
    for path, text in compiled.files.items():
        write_atomic(path, text)
    if compiled.plan:
        from meshwright.spec.plan_file import save_plan

        save_plan(compiled.plan, compiled.run.plan)
    write_record(compiled, code)

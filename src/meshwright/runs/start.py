"""From a recipe to a job: preflight, assets, frozen code, the run directory, submission."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.assets.provenance import record_code, wants_snapshot
from meshwright.assets.staged import Staged
from meshwright.backends import find_backend
from meshwright.backends.bad_nodes import without_bad_nodes
from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic
from meshwright.base.launch import Launch, late
from meshwright.base.rundir import RunDir
from meshwright.base.secrets import is_secret
from meshwright.compile.compiler import Compiled, compile_recipe, run_name, run_values
from meshwright.compile.jobs import size_values
from meshwright.compile.preflight import command_environment
from meshwright.recipe.findings import Findings, placed
from meshwright.recipe.interpolation import marks
from meshwright.recipe.load import Resolved, read_recipe
from meshwright.recipe.stored import stored_recipe
from meshwright.recipe.tree import texts
from meshwright.runs.elsewhere import start_elsewhere, with_its_variables
from meshwright.runs.record import read_record, write_record
from meshwright.runs.state import Status, read_status
from meshwright.runs.submit import Notice, Submission, SubmittedJob, render, submit

if TYPE_CHECKING:
    from meshwright.assets.code_copies import SweepCode
    from meshwright.assets.code_files import CodeFiles
    from meshwright.assets.snapshot import CodeSnapshot


def run_recipe(
    path: str | Path, overrides: Sequence[str] = (), *, out: Path | None = None, **options: Any
) -> Status:
    """Run a recipe to its end. The other options are those of `read_recipe`."""
    from meshwright.runs.follow import follow

    source = with_its_variables(read_recipe(path, overrides, **options))
    return follow(start_run(source.resolve(), out=out))


def start_run(
    resolved: Resolved,
    *,
    out: Path | None = None,
    detach: bool = False,
    notice: Notice = lambda _: None,
) -> SubmittedJob:
    """Make a new run in `out`, and submit it."""
    run = RunDir.fresh(run_name(resolved), out)
    if resolved.recipe.cluster.ssh:
        return start_elsewhere(resolved, run, notice)
    compiled = prepare_run(resolved, run, notice=notice)
    return submit(
        compiled.launch, compiled.run, secrets=compiled.secrets, detach=detach, notice=notice
    )


def dry_run(resolved: Resolved, *, out: Path | None = None) -> tuple[Compiled, Submission]:
    """Return what would be submitted. No check command runs, and no asset is staged."""
    run = RunDir.fresh(run_name(resolved), out)
    compiled = compile_recipe(resolved, run, rehearsal=True, also=_check_queue)
    launch, notices = without_bad_nodes(compiled.launch)
    return replace(compiled, notices=(*compiled.notices, *notices)), render(launch, compiled.run)


def prepare_run(
    resolved: Resolved,
    run: RunDir,
    *,
    notice: Notice = lambda _: None,
    code: SweepCode | None = None,
) -> Compiled:
    """Compile and check a recipe, stage its assets, freeze its code and write its directory.

    The cheapest checks come first. The points of a sweep each get a copy of its `code`.
    A run directory that was prepared and never submitted may be prepared again.
    """
    if resolved.recipe.cluster.ssh:
        raise resolved.origin("cluster", "ssh").error(
            "a run with cluster.ssh is prepared on that host, and not here",
            "Use `start_run`. A sweep needs one host for all its points, set outside `sweep`.",
        )
    made = not run.path.exists()
    if not made and (run.attempts() or read_status(run).state != "created"):
        raise InputError(f"{run.path} has been submitted, and no run overwrites another")
    surveys: list[CodeFiles] = []
    same_code = code is not None and code.has_frozen

    def before_staging(filled: Resolved, launch: Launch, findings: Findings) -> None:
        _check_queue(filled, launch, findings)
        if code is None and wants_snapshot(filled):
            from meshwright.assets.code_files import select_code

            with findings.at():
                surveys.append(select_code(filled, run.path.parent))
        _run_checks(early, filled, launch, findings)

    here = {n: c for n, c in resolved.recipe.checks.items() if c.where == "here"}
    # A check waits for the assets only if it names one, or could import one.
    imports = any(asset.importable for asset in resolved.recipe.assets.values())
    after_staging = [
        name for name, check in here.items() if imports or "\0assets." in "".join(check.run)
    ]
    early = [name for name in here if name not in after_staging]
    compiled = compile_recipe(resolved, run, also=before_staging)
    if assets := _stage(resolved, run, notice, {}):
        compiled = compile_recipe(
            resolved, run, assets=assets, also=partial(_run_checks, after_staging)
        )
    for text in compiled.notices:
        notice(text)
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        state = record_code(resolved, run.code_diff, again=same_code)
        if snapshot := _own_code(compiled, code, surveys, notice):
            compiled, state = compiled.frozen(snapshot), {**(state or {}), **snapshot.as_json()}
        write_compiled(compiled, state, resolved.source.path)
    except BaseException:
        if made:
            shutil.rmtree(run.path, ignore_errors=True)
        raise
    return compiled


def recompile(
    run: RunDir, overrides: Sequence[str] = (), *, notice: Notice = lambda _: None
) -> tuple[Launch, Mapping[str, str]]:
    """Compile a run again from its record, with its own code and assets, and rewrite its files."""
    from meshwright.assets.code_copies import copy_for
    from meshwright.assets.snapshot import CodeSnapshot

    record = read_record(run)
    resolved = recorded_recipe(record, overrides)
    assets = stage_again(run, record, resolved, notice, run)
    state = record["code"]
    if code := CodeSnapshot.recorded(state):
        code = replace(code, path=run.code) if run.code.exists() else copy_for(run, code)
        state = {**state, **code.as_json()}
    compiled = compile_again(run, resolved, assets, code, notice)
    write_compiled(compiled, state, Path(record["path"]))
    return compiled.launch, compiled.secrets


def stage_again(
    run: RunDir, record: Mapping[str, Any], resolved: Resolved, notice: Notice, staged_for: RunDir
) -> dict[str, Staged]:
    """Return a recorded run's assets, as they were unless `resolved` describes them differently.

    Each is marked as in use, so that pruning spares it. Those that are gone are fetched again.
    """
    if not resolved.recipe.assets:
        return {}
    old = _with_sizes(recorded_recipe(record, ()), staged_for).recipe.assets
    new = _with_sizes(resolved, run).recipe.assets
    recorded = {name: Staged.from_json(body) for name, body in record["assets"].items()}
    kept = {name: asset for name, asset in recorded.items() if old[name] == new.get(name)}
    return _stage(resolved, run, notice, kept)


def compile_again(
    run: RunDir,
    resolved: Resolved,
    assets: Mapping[str, Staged],
    code: CodeSnapshot | None,
    notice: Notice,
) -> Compiled:
    """Compile a recorded recipe, to start from the run's frozen `code` if it has any."""
    if code:  # The checkout may have changed, so preflight looks at the copy.
        inside = resolved.folder.resolve().relative_to(code.root) / resolved.source.path.name
        resolved = replace(resolved, source=replace(resolved.source, path=code.path / inside))
    compiled = compile_recipe(resolved, run, assets=assets, also=_check_queue)
    for text in compiled.notices:
        notice(text)
    return compiled.frozen(code) if code else compiled


def recorded_recipe(record: Mapping[str, Any], overrides: Sequence[str]) -> Resolved:
    """Return the recipe that a run's record holds, with `overrides` on top."""
    resolved = stored_recipe(record, overrides)
    used = [text for key, text in texts(resolved.tree) if key[0] != "assets"]
    missing = {name for text in (*used, *resolved.source.args) for name in marks(text)}
    # A search path's own name and `${rank:NAME}` are late references too, but not secrets.
    withheld = [name for name, value in record["written"]["read"].items() if value == late(name)]
    declared = [*resolved.secrets.declared, *withheld]
    refuse_missing_secrets(name for name in missing if is_secret(name, declared))
    return resolved


def refuse_missing_secrets(missing: Iterable[str]) -> None:
    """Raise if a recorded run needs secrets that the environment no longer has."""
    if names := sorted(missing):
        raise InputError(
            f"the run needs {', '.join(names)}, and secrets are not stored",
            remedy="Set them in the environment again.",
        )


def _check_queue(resolved: Resolved, launch: Launch, findings: Findings) -> None:
    if launch.roles:
        with findings.at(resolved.origin("cluster")):
            try:
                find_backend(launch.target.backend)
            except InputError as error:
                raise placed(error, resolved.origin("cluster", "backend")) from None
            render(launch, RunDir.fresh(launch.name))


def _run_checks(
    names: Sequence[str], resolved: Resolved, launch: Launch, findings: Findings
) -> None:
    if names:
        from meshwright.compile.check_commands import run_checks

        run_checks(resolved, launch, names, findings)


def _with_sizes(resolved: Resolved, run: RunDir) -> Resolved:
    return resolved.filled(run_values(run) | size_values(resolved))


def _stage(
    resolved: Resolved, run: RunDir, notice: Notice, kept: Mapping[str, Staged]
) -> dict[str, Staged]:
    if not resolved.recipe.assets:
        return {}
    from meshwright.assets.staging import Stager

    def environment(assets: Mapping[str, Staged]) -> dict[str, str]:
        compiled = compile_recipe(resolved, run, rehearsal=True, strict=False, assets=assets)
        return command_environment(resolved, compiled.launch)

    return Stager(_with_sizes(resolved, run), run.path, notice, environment, pinned=kept).all()


def _own_code(
    compiled: Compiled, sweep: SweepCode | None, surveys: Sequence[CodeFiles], notice: Notice
) -> CodeSnapshot | None:
    """Give a run its own copy of the code, if it is to have one."""
    run, resolved = compiled.run, compiled.resolved
    if resolved.recipe.code.snapshot is False or not (sweep or surveys):
        return None
    from meshwright.assets.code_copies import freeze_for, remove_unused_code

    remove_unused_code(run)
    if sweep:
        return sweep.copy_for(run, resolved, notice)
    return freeze_for(run, surveys[0], resolved, notice)


def write_compiled(compiled: Compiled, code: dict[str, Any] | None, recipe: Path) -> None:
    """Write the engines' files, the plan and the record into a run's directory."""
    for path, text in compiled.files.items():
        write_atomic(path, text)
    if compiled.plan:
        from meshwright.spec.plan_file import save_plan

        save_plan(compiled.plan, compiled.run.plan)
    write_record(compiled, code, recipe)

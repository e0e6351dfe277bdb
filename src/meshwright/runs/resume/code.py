"""Which code a resumed run starts from: its frozen copy, or the checkout as it is now."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshwright.assets.code_changes import changed_files, update_code
from meshwright.assets.code_copies import copy_for
from meshwright.assets.code_files import CodeFiles, select_code, select_working_folder
from meshwright.assets.provenance import record_code
from meshwright.assets.snapshot import CodeSnapshot
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.launch import Launch
from meshwright.base.rundir import RunDir
from meshwright.base.units import format_names
from meshwright.recipe.load import Resolved
from meshwright.runs.relocation import relocated
from meshwright.runs.submit import Notice


@dataclass(frozen=True)
class ResumedCode:
    """A run's copy of the code, and what a resume has to do to it."""

    run: RunDir
    resolved: Resolved
    found: CodeSnapshot
    """Where the copy is now. Older sweeps keep all their points' code in the first run."""
    update: CodeFiles | None
    """The checkout's files, if the copy is to be updated from them."""
    changes_record: bool

    @property
    def checked(self) -> CodeSnapshot | None:
        """The copy that preflight is to look at, or None for the checkout."""
        return None if self.update else self.found

    @property
    def _own(self) -> CodeSnapshot:
        return replace(self.found, path=self.run.code)

    def put_in_place(
        self, state: Mapping[str, Any], keep: Callable[[Iterable[Path]], None], notice: Notice
    ) -> dict[str, Any]:
        """Create or update the run's `code` folder, and return the record's new `code` entry."""
        run, resolved = self.run, self.resolved
        if self.found != self._own and self.found.path.exists():
            copy_for(run, self.found)
        if self.update:
            names = update_code(self._own, self.update, resolved, keep, notice)
            if not self.found.live:
                notice(
                    f"New code: {format_names(names)}." if names else "The code has not changed."
                )
        if self.update and self.changes_record:
            keep([run.code_diff])
            run.code_diff.unlink(missing_ok=True)
            state = record_code(resolved, run.code_diff) or {}
        return {**state, **self._own.as_json()}

    def applied_to(self, launch: Launch) -> Launch:
        """Return a launch that was compiled for `checked`, changed to start in the run's code."""
        if self.update:
            return self._own.applied_to(launch, self.resolved.source.inherited)
        moved: Launch = relocated(launch, self.found.path, self.run.code)
        return moved


def check_code(
    run: RunDir, record: Mapping[str, Any], resolved: Resolved, notice: Notice, *, new_code: bool
) -> ResumedCode | None:
    """Decide on a resumed run's code, and warn if it is older than the checkout.

    Return None for a run that starts in the checkout itself.
    """
    recorded = CodeSnapshot.recorded(record["code"])
    if recorded is None:
        return None
    beside = RunDir(run.path.parent / recorded.path.parent.name).code
    path = next((p for p in (run.code, beside, recorded.path) if p.is_dir()), run.code)
    code, survey, changed = replace(recorded, path=path), None, []
    try:
        if not resolved.folder.is_dir():
            raise InputError(f"there is no new code, since {resolved.folder} is gone")
        list_files = select_working_folder if code.live else select_code
        survey = list_files(resolved, run.path.parent, root=code.root)
        changed = changed_files(code, survey)
    except (MeshwrightError, OSError) as error:
        if new_code:
            raise
        if resolved.folder.is_dir():
            notice(f"warning: this runs frozen code, which may differ from {code.root}: {error}")
    update = survey if new_code or code.live else None
    if not (update or path.exists()):
        raise InputError(
            f"the run's frozen code is gone from {recorded.path}",
            remedy=f"With --new-code, it is copied again from {code.root}.",
        )
    if changed and not update:
        notice(
            f"warning: this runs the code as it was frozen, without the later changes to "
            f"{format_names(changed)} in {code.root}. To run those, use `mw resume RUN --new-code`."
        )
    if any(code.root / name == resolved.source.path.resolve() for name in changed):
        notice("A resume does not read the recipe's file again; give its changes as KEY=VALUE.")
    moved = recorded.path != run.code or not path.exists()
    return ResumedCode(run, resolved, code, update, moved or bool(update and (new_code or changed)))

"""A proposal's changes as the edits that make them, with their files and lines."""

from collections.abc import Sequence
from typing import Any

from meshwright.base.errors import InputError
from meshwright.engines.reading.arguments import typed_value
from meshwright.engines.shared.syntax import shown
from meshwright.experiments.advice.job_advice import AdvisedChange
from meshwright.experiments.advice.proposal import Proposal
from meshwright.experiments.advice.writing import editable_entry
from meshwright.readers.configs import Config
from meshwright.readers.editing import REMOVED, Change, Edit, edit
from meshwright.runs.user_jobs.user_job import UserJob


def _edits(user_job: UserJob, changes: Sequence[Change]) -> list[Edit]:
    """Return the edits that make the changes. There are none if they must be made by hand."""
    entry = editable_entry(user_job)
    try:
        return edit(entry.reading, changes).edits if entry and entry.reading else []
    except InputError:
        return []


def described_changes(user_job: UserJob, proposal: Proposal) -> list[AdvisedChange]:
    edits = _edits(user_job, proposal.changes)
    found = []
    for change, old, reason in zip(
        proposal.changes, proposal.replaced, proposal.reasons, strict=True
    ):
        name, new = change.name.lstrip("+"), None if change.value is REMOVED else change.value
        old_value = _typed(old.value) if old else None
        file, line = (old.file, old.line) if old else (None, 0)
        texts = _text(change, old_value) if old else "", _text(change, change.value)
        if made := next((each for each in edits if each.change is change), None):
            file, line = made.file, made.line
            # A key that is added to a config is clearer under its whole name.
            is_new_key = isinstance(change.target, Config) and not made.old
            texts = ("", texts[1]) if is_new_key else (_balanced(made.old), _balanced(made.new))
        elif not old and user_job.sheet:
            file, line = user_job.sheet.entry.file, user_job.sheet.entry.line
        found.append(
            AdvisedChange(
                name,
                old_value,
                _typed(new),
                str(file) if file else None,
                line or None,
                reason,
                *texts,
            )
        )
    return found


def in_one_line(proposal: Proposal, advised: Proposal | None = None) -> str:
    """Return a proposal's settings, without those of the `advised` one if it has them all."""
    own, others = (
        [_text(c, c.value) or f"no {c.name}" for c in each.changes] if each else []
        for each in (proposal, advised)
    )
    if set(others) <= set(own):
        return ", ".join(text for text in own if text not in others)
    return f"In place of the changes above, {', '.join(own)}"


def _balanced(text: str) -> str:
    """Return an excerpt without the closing quote of a string that began before it."""
    return text.removesuffix('"') if text.count('"') % 2 else text


def _typed(value: Any) -> Any:
    return typed_value(value) if isinstance(value, str) else value


def _text(change: Change, value: Any) -> str:
    """Return a setting as its holder would write it. One that is absent has no text."""
    if value is REMOVED:
        return ""
    if change.name.startswith("-"):
        return change.name if value is True else f"{change.name} {shown(value)}"
    return f"{change.name}{': ' if isinstance(change.target, Config) else '='}{shown(value)}"

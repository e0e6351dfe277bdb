"""The sections of a report's page that explain a failure or a hang."""

from meshwright.base.blame import Blame
from meshwright.measure.failure import Diagnosis
from meshwright.views.blame_text import finding_text, stack_lines, wait_rows
from meshwright.views.page import PageSection, Quote
from meshwright.views.run_text import failure_title
from meshwright.views.table import Table


def failure_sections(failure: Diagnosis, suffix: str = "") -> list[PageSection]:
    """Return the failure with its advice and, for a hang, the waits and the stacks."""
    blame = failure.blame
    parts: list[str | Quote] = [Quote(failure.evidence), failure.advice]
    if blame and blame.summary != failure.evidence:
        parts.insert(1, finding_text(blame))
    first = PageSection(failure_title(failure) + suffix, parts, alert=True)
    return [first, *(_blame_sections(blame, suffix) if blame else ())]


def _blame_sections(blame: Blame, suffix: str) -> list[PageSection]:
    sections = []
    if rows := wait_rows(blame):
        table = Table(("Waiting", "In", "For"), rows)
        sections.append(PageSection(f"Who waited for whom{suffix}", [table]))
    if blame.stacks:
        stacks = [Quote("\n".join(stack_lines(group))) for group in blame.stacks]
        sections.append(PageSection(f"Ranks by stack{suffix}", stacks))
    return sections

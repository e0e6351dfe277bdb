"""The sections of a report's page that explain a failure or a hang."""

from meshwright.base.blame import Blame
from meshwright.measure.failure import Diagnosis
from meshwright.views.blame_text import stack_lines, wait_rows
from meshwright.views.page import PagePart, PageSection, Quote
from meshwright.views.run_answer import failure_answer
from meshwright.views.table import Table
from meshwright.views.wait_chart import wait_pictures

_OPEN_STACKS = 4


def failure_sections(failure: Diagnosis, suffix: str = "") -> list[PageSection]:
    """Return the failure's evidence and advice and, for a hang, the waits and the stacks."""
    blame = failure.blame
    parts: list[PagePart] = [Quote(failure.evidence), failure.advice]
    if suffix:  # The page's own answer is about something else.
        parts.insert(0, failure_answer(failure))
    first = PageSection(f"The cause, and what to do{suffix}", parts, alert=True)
    return [first, *(_blame_sections(blame, suffix) if blame else ())]


def _blame_sections(blame: Blame, suffix: str) -> list[PageSection]:
    waits = Table(("waiting", "in", "for"), wait_rows(blame))
    stacks = [Quote("\n".join(stack_lines(group))) for group in blame.stacks]
    return [
        PageSection(f"Who waited for whom{suffix}", wait_pictures(blame)),
        PageSection(f"Unfinished collectives{suffix}", [waits], folded=True),
        PageSection(f"Ranks by stack{suffix}", stacks, folded=len(stacks) > _OPEN_STACKS),
    ]

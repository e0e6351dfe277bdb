"""Who waited for whom in a hung job, and its ranks grouped by stack."""

from meshwright.base.blame import Blame, StackGroup, ranks_text
from meshwright.measure.text import plain

_WAITS_SHOWN, _STACKS_SHOWN, _FRAMES_SHOWN = 8, 6, 5


def finding_text(blame: Blame) -> str:
    """Return the finding as sentences, which say so if it names nobody."""
    text = f"{blame.summary[:1].upper()}{blame.summary[1:]}."
    if not blame.ranks and blame.cause != "link":
        text += " The evidence does not decide which rank is at fault."
    if blame.suspects and blame.cause != "link":
        text += f" Not cleared: {ranks_text(blame.suspects)}."
    return plain(text)


def wait_rows(blame: Blame) -> list[tuple[str, str, str]]:
    """Return the waiting ranks, their call, and the ranks that have not made it."""
    return [
        (ranks_text(w.ranks), w.operation, ranks_text(w.waiting_for) if w.waiting_for else "")
        for w in blame.waits
    ]


def stack_lines(group: StackGroup, frames: int | None = None) -> list[str]:
    head = ranks_text(group.ranks) + (f" ({group.state})" if group.state else "")
    return [head, *(f"  {plain(frame)}" for frame in group.frames[:frames])]


def blame_lines(blame: Blame, *, finding: bool = True) -> list[str]:
    """Return the finding, the waits nearest to the cause, and the top of the rarest stacks."""
    lines = [finding_text(blame)] if finding else []
    if rows := wait_rows(blame):
        lines.append("Who waited for whom:")
        for ranks, call, absent in rows[:_WAITS_SHOWN]:
            lines.append(f"  {ranks} in {call}" + (f", for {absent}" if absent else ""))
        lines += ["  ..."] if len(rows) > _WAITS_SHOWN else []
    if blame.stacks:
        lines.append("Ranks by stack, innermost call first:")
        for group in blame.stacks[:_STACKS_SHOWN]:
            lines += [f"  {line}" for line in stack_lines(group, _FRAMES_SHOWN)]
        lines += ["  ..."] if len(blame.stacks) > _STACKS_SHOWN else []
    return lines

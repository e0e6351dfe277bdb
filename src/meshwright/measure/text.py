"""Removing colours from log lines, and reading the rank prefixes that launchers add."""

import re

from meshwright.base.secrets import without_credentials
from meshwright.base.terminal import COLOUR

_RANK = re.compile(
    r"""\[(?:rank|default)\ ?(\d+)\]      # torchrun, and torch's own traceback prefix
    | ^\s*(\d+):\                         # srun --label
    | ^\[\d+,(\d+)\]<std                  # mpirun --tag-output
    | ^\[(?!\d+[.:])[\w-]+[.:](\d+)\]\    # ours, but not a time, as in dmesg
    | ^(?!(?:epoch|step|iter|iteration|batch|line|gpu|error|attempt)\ )
      [\w.-]+\ (\d+):\                    # PALS mpiexec --label
    | \brank=(\d+),\ pid=                 # Ray Train and SkyPilot
    """,
    re.IGNORECASE | re.VERBOSE,
)


def plain(line: str) -> str:
    """Return a line that is safe to quote: no colours, control characters or URL passwords."""
    text = re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", "", COLOUR.sub("", line))
    return without_credentials(text).rstrip()


def rank_span(line: str) -> tuple[int, int] | None:
    """Return where a line's prefix gives the rank. The innermost prefix is the most exact."""
    matches = list(_RANK.finditer(line, 0, 120))
    return matches[-1].span(matches[-1].lastindex or 0) if matches else None

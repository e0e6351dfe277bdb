"""Lending the terminal of `mw run` to the debugger of a rank on the same machine."""

import os
from contextlib import suppress

from meshwright.agent.processes import is_alive, process_name

TERMINAL_VARIABLE = "MESHWRIGHT_TERMINAL"


def offer_terminal(rank: str = "") -> bool:
    """Offer our terminal to the jobs that we start, and return whether we have one to offer.

    With a `rank`, such as `3` or `train.3`, all other ranks skip their breakpoints.
    """
    with suppress(OSError):
        if os.tcgetpgrp(0) == os.getpgrp():
            os.environ[TERMINAL_VARIABLE] = f"{process_name(os.getpid())} {os.ttyname(0)} {rank}"
            return True
    return False


def take_terminal(env: dict[str, str]) -> None:
    """Turn an offer in `env` into the hook's setting. On another machine it is withdrawn."""
    owner, _, setting = env.pop(TERMINAL_VARIABLE, "").partition(" ")
    if setting and is_alive(owner):
        env[TERMINAL_VARIABLE] = setting

"""The standard streams, which may be closed or broken."""

import os
import sys
from contextlib import suppress


def say(text: str) -> None:
    """Print to the job's log, from which `mw run` shows it. A full disk does not end the job."""
    with suppress(OSError):
        print(f"meshwright: {text}", flush=True)


def open_standard_streams() -> None:
    """Point closed standard streams at the null device.

    Otherwise the next file to be opened takes such a stream's descriptor: our output is written
    into that file, and a child that needs the file finds it replaced by its own stream.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            # The lowest free descriptor is this one.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        if getattr(sys, name) is None:
            mode = "r" if name == "stdin" else "w"
            stream = os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False)
            setattr(sys, name, stream)

"""Ray: the driver is a process of this machine, and `ray_launcher` takes the place of srun."""

import sys
from collections.abc import Sequence
from pathlib import Path

from meshwright.backends.interface import Backend, Submission
from meshwright.backends.local import render_here
from meshwright.base.launch import Launch
from meshwright.base.rundir import Attempt, SubmissionDir


def ray_launcher(attempt: Attempt, private: Path | None, spread: Sequence[str] = ()) -> list[str]:
    """Return the launcher's command. `spread` starts a program on each node of an allocation."""
    module = "meshwright.backends.ray_launcher"
    return [sys.executable, "-P", "-m", module, str(attempt.path), str(private or ""), *spread]


class Ray(Backend):
    name = "ray"

    def render(self, launch: Launch, place: SubmissionDir) -> Submission:
        return render_here(launch, place)

    def launchers(self, launch: Launch, attempt: Attempt, private: Path | None) -> list[list[str]]:
        return [ray_launcher(attempt, private)]


BACKEND = Ray()

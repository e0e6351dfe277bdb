"""Real gloo jobs with one faulty rank. `make check-blame` runs 50 of them."""

import os
import random
import sys
from pathlib import Path

import pytest

FAULTS = ("skip", "gil", "sleep", "other call", "stop", "other size")
TRIALS = int(os.environ.get("MESHWRIGHT_BLAME_TRIALS", 0))


@pytest.mark.parametrize("seed", range(TRIALS or 3))
def test_the_guilty_rank_is_named(project, seed):
    draw, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    size, width = draw.choice([(4, 2), (6, 2), (6, 3), (8, 2), (8, 4)] if TRIALS else [(4, 2)])
    guilty, step = draw.randrange(size), draw.randrange(6, 10)
    call = draw.randrange(3 if fault.startswith("other") else 4)
    times_out = draw.random() < 0.5  # Or else the hang is caught by its length.
    numbers = guilty, step, call, width, 4 if times_out else 300
    script = Path(__file__).with_name("faulty_ranks.py")
    role = {
        "gpus": size,
        "run": [sys.executable, str(script), fault, *map(str, numbers)],
        "env": {"GLOO_SOCKET_IFNAME": "lo"},
    }
    if not times_out:
        role |= {"stall": "auto", "least_pause": 0.3}
    failure = project.write(role, grace=1).run()["failure"]
    assert failure["ranks"] == [guilty], (fault, size, numbers, project.done.stderr[-4000:])
    assert failure["rank"] == guilty and failure["log"].endswith(f"work.{guilty}.log")
    causes = {"skip": ("deadlock", "mismatch", "absent"), "other call": ("mismatch",)}
    causes["other size"] = ("mismatch",)
    assert failure["blame"]["cause"] in causes.get(fault, ("absent",))
    if fault in ("sleep", "gil"):
        stack = failure["blame"]["stacks"][0]
        assert stack["ranks"] == [guilty] and "faulty_ranks.py" in stack["frames"][0]

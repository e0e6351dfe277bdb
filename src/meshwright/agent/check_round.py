"""One node's part in a round of the node check: its health, and a timed test with its partner.

It runs as a role's only process on the node, and prints what it found as its last line.
"""

import json
import os
import socket
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from meshwright.agent.health import NodeHealth, read_health
from meshwright.base import shared_fs
from meshwright.base.files import write_atomic
from meshwright.base.rundir import RunDir
from meshwright.base.vendors import VENDORS

MARK = "[meshwright] node check: "
PAIR_TEST_S = 180
"""For a cold import of torch and the start of NCCL. The test itself takes a second or two."""
_NO_TORCH = 3
_PROGRAM = Path(__file__).parents[1] / "workloads" / "pair_test.py"


@dataclass
class RoundReport:
    health: NodeHealth
    pair_s: float | None = None
    """The time of the pair's test, or None if there was none or it failed."""
    pair_error: str = ""


def run_round(python: str, host: str, *partners: str) -> int:
    """Check this node. `partners` has each node's partner, or `-` for none."""
    node, vendor = int(os.environ["RANK"]), os.environ["MESHWRIGHT_VENDOR"]
    devices = int(os.environ["MESHWRIGHT_DEVICE_COUNT"])
    report = RoundReport(read_health(vendor, devices))
    if partners[node].isdecimal():
        pair = sorted((node, int(partners[node])))
        run = RunDir(Path(os.environ["MESHWRIGHT_RUN_DIR"]))
        meeting = run.attempt(int(os.environ["MESHWRIGHT_ATTEMPT"])).path / "pairs" / str(pair[0])
        test = _PairTest(meeting, pair.index(node), report)
        test.run(python, host or socket.gethostname(), vendor if devices else "cpu", devices)
    print(MARK + json.dumps(asdict(report)), flush=True)
    return 0


class _PairTest:
    """Two nodes meet through a file, in which the first leaves its address."""

    def __init__(self, meeting: Path, side: int, report: RoundReport) -> None:
        self._meeting, self._side, self._report = meeting, side, report
        self._failed = meeting.with_suffix(".failed")
        self._deadline = time.monotonic() + PAIR_TEST_S

    def run(self, python: str, host: str, vendor: str, devices: int) -> None:
        if not self._side:
            with socket.create_server(("", 0)) as free:
                write_atomic(self._meeting, f"{host}:{free.getsockname()[1]}")
        while not shared_fs.refresh(self._meeting):
            if not self._may_wait():
                return
        count, kind = 1 if vendor == "cpu" else devices, VENDORS[vendor]
        argv = [python, str(_PROGRAM), self._meeting.read_text(), kind.torch_device]
        argv += [kind.collectives, str(count), str(self._side)]
        try:
            workers = [
                subprocess.Popen([*argv, str(local)], stdout=subprocess.PIPE, text=True)
                for local in range(count)
            ]
        except OSError as error:
            self._fail(f"{python} cannot be run: {error.strerror}")
            return
        self._await(workers, python)
        for worker in workers:
            worker.kill()

    def _await(self, workers: "list[subprocess.Popen[str]]", python: str) -> None:
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            if not self._may_wait():
                return
        if _NO_TORCH in statuses:
            self._fail(f"{python} has no torch")
        elif any(statuses):
            self._fail("its collective failed")
        else:
            self._report.pair_s = max(float(w.communicate()[0].split()[-1]) for w in workers)

    def _may_wait(self) -> bool:
        time.sleep(0.2)
        if self._failed.exists():
            self._report.pair_error = self._failed.read_text()
        elif time.monotonic() > self._deadline:
            self._fail(f"its collective did not end within {PAIR_TEST_S} s")
        return not self._report.pair_error

    def _fail(self, reason: str) -> None:
        self._report.pair_error = reason
        write_atomic(self._failed, reason)

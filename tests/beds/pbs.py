"""PBS has no server to install, so `pbs_commands.py` stands in for its commands."""

import json
import shlex
import sys
from pathlib import Path

from beds.bed import Bed, wait_until


class PbsBed(Bed):
    cluster = {"backend": "pbs"}  # noqa: RUF012

    def __init__(self, folder):
        super().__init__(folder)
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("pbs_commands.py"))]
        for name in ("bin", "jobs", "faults"):
            (folder / name).mkdir()
        for name in ("qsub", "qstat", "qdel", "qrls", "mpiexec"):
            path = folder / "bin" / name
            path.write_text(f'#!/bin/sh\nexec {shlex.join([*program, str(folder), name])} "$@"\n')
            path.chmod(0o755)
        self.env["PATH"] = f"{folder / 'bin'}:{self.env['PATH']}"

    def jobs(self):
        """Return each job as qstat shows it, in the order submitted."""
        paths = sorted((self.folder / "jobs").glob("*/job.json"), key=lambda p: int(p.parent.name))
        return [json.loads(path.read_text()) for path in paths]

    def calls(self):
        path = self.folder / "calls"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def fail(self, command, *, stderr="", stdout="", status=1, times=1, anyway=False):
        """Make a command answer so, the next few times. With `anyway`, it does its work first."""
        fault = {"stderr": stderr, "stdout": stdout, "status": status, "anyway": anyway}
        folder = self.folder / "faults" / command
        folder.mkdir(exist_ok=True)
        first = len(list(folder.iterdir()))
        for number in range(first, first + times):
            (folder / f"{number:04}").write_text(json.dumps(fault))

    def limit(self, **jobs_by_queue):
        """Refuse a user's jobs past these counts."""
        (self.folder / "limits.json").write_text(json.dumps(jobs_by_queue))

    def close(self):
        for fault in (self.folder / "faults").glob("*/*"):
            fault.unlink()
        for job in self.jobs():
            if job["job_state"] != "F":
                self.run("qdel", job["id"])
        wait_until(lambda: all(job["job_state"] == "F" for job in self.jobs()))

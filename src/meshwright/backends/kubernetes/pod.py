"""The first process of each pod. It starts the node's agent for each attempt.

The pod with index 0 also runs the driver, but only while every pod is up. When one is evicted or
lost, it signals the driver as a scheduler would, and starts it again once the pod is replaced.

job.sh starts it as `python -m meshwright.backends.kubernetes.pod SUBMISSION`.
"""

import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path

from meshwright.agent import agent_command, processes
from meshwright.agent.doorbell import poll_interval_s
from meshwright.agent.guard import ORPHAN_GRACE_S, wait_for
from meshwright.agent.journal import JournalEntry, JournalReader, JournalWriter
from meshwright.agent.results import Failure, Result
from meshwright.backends.kubernetes.launcher import SUBMISSION_VARIABLE
from meshwright.backends.kubernetes.manifests import (
    NODE_VARIABLE,
    SECRETS_FOLDER,
    TERMINATED_STATUS,
    settings_of,
)
from meshwright.backends.kubernetes.roster import (
    Roster,
    beat_interval_s,
    orders_journal,
    pod_journal,
)
from meshwright.backends.kubernetes.states import store_failure
from meshwright.backends.outcome import load_outcome
from meshwright.base import shared_fs
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import load_launch
from meshwright.base.private import read_secrets
from meshwright.base.rundir import SubmissionDir
from meshwright.base.streams import say
from meshwright.base.units import format_seconds

_TERMINATION_LOG = Path("/dev/termination-log")


class Pod:
    def __init__(self, place: SubmissionDir, index: int) -> None:
        self._place, self._index = place, index
        shared_fs.refresh(place.run.launch)  # A resume may have replaced it.
        self._launch = load_launch(place.run.launch)
        self._token = os.urandom(6).hex()
        self._journal = JournalWriter(pod_journal(place, index))
        self._orders = JournalReader(orders_journal(place))
        # The others watch only the first, so that reads grow with the pods and not their square.
        self._roster = Roster(place, range(self._launch.nodes if index == 0 else 1))
        self._agent: int | None = None
        self._attempt = ""
        self._leader = ""
        """The token of the first pod, when our agent was started."""
        self._kill_agent_at = inf
        self._driver: int | None = None
        self._members: list[str] = []
        """The tokens of the pods with which the driver was started, until one of them is lost."""
        self._leaving = False
        self._complete_time = time.monotonic()
        """When this pod last found the others up."""

    def run(self) -> int:
        """Serve the job to its end, and return the pod's exit status."""
        signals = processes.Signals()
        processes.adopt_orphans("pod")
        self._journal.write("up", token=self._token, node=os.environ.get(NODE_VARIABLE))
        nodes, next_beat = self._launch.nodes, 0.0
        try:
            while True:
                wait_for(
                    [signals], beat_interval_s(nodes) if self._agent else poll_interval_s(nodes)
                )
                if set(signals.take()) & set(processes.STOP_SIGNALS):
                    self._leave()
                self._reap()
                for order in self._orders.read(fresh=self._agent is None):
                    self._take(order)
                if time.monotonic() >= self._kill_agent_at:
                    self._signal(self._agent, signal.SIGKILL)
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + beat_interval_s(nodes)
                    with suppress(OSError):
                        os.utime(pod_journal(self._place, self._index))
                    if (status := self._look()) is not None:
                        return status
        finally:
            with suppress(OSError):
                self._journal.write("gone")

    def _leave(self) -> None:
        """Pass on Kubernetes' SIGTERM, on which ranks get their checkpoint signal."""
        if not self._leaving:
            self._leaving = True
            self._signal(self._driver, signal.SIGTERM)
            if not shared_fs.exists(self._place.cancel):  # Else the driver orders a plain stop.
                self._signal(self._agent, signal.SIGTERM)
            self._journal.write("leaving")

    def _take(self, order: JournalEntry) -> None:
        if order["kind"] == "start" and self._token in order["tokens"] and not self._leaving:
            self._end_agent(-signal.SIGKILL)
            self._attempt, self._leader = order["attempt"], order["tokens"][0]
            arguments = ("node", self._attempt, SECRETS_FOLDER, str(self._index))
            self._agent = _spawn(agent_command(sys.executable, *arguments), os.environ)
        elif order["kind"] == "abort" and order["attempt"] == self._attempt and self._agent:
            self._stop_agent(order["grace_s"])

    def _stop_agent(self, grace_s: float) -> None:
        if self._kill_agent_at == inf:
            self._signal(self._agent, signal.SIGTERM)
        self._kill_agent_at = min(self._kill_agent_at, time.monotonic() + grace_s + ORPHAN_GRACE_S)

    def _reap(self) -> None:
        ended, _ = processes.reap()
        if self._agent in ended:
            self._end_agent(ended[self._agent])
        if self._driver in ended:
            status, self._driver = ended[self._driver], None
            # With status 0 and no outcome, it has requeued the job.
            if status and not self._leaving and not self._has_ended():
                raise MeshwrightError(f"the job's driver {processes.describe_status(status)}")

    def _end_agent(self, status: int) -> None:
        """Leave nothing of an attempt running, and report its agent's status."""
        if self._agent:
            if status:  # An agent that ends by itself has left nothing.
                processes.kill_descendants(spare=[self._driver] if self._driver else [])
            self._agent, self._kill_agent_at = None, inf
            self._journal.write("exit", attempt=self._attempt, status=status)

    def _look(self) -> int | None:
        """Act on the state of the other pods. Return an exit status if this one is done."""
        self._roster.update()
        pods, now = self._roster.pods, time.monotonic()
        if self._driver:
            self._complete_time = now
            self._signal_losses()
            return None
        if self._agent:
            self._complete_time = now
            if self._index and (pods[0].is_lost or pods[0].token != self._leader):
                self._stop_agent(self._launch.checkpoint_grace_s)  # No order to stop will come.
            return None
        if self._has_ended():
            return 0
        if self._leaving:
            return TERMINATED_STATUS
        missing = [index for index, pod in pods.items() if not pod.is_ready]
        if self._index == 0 and (not missing or shared_fs.exists(self._place.cancel)):
            self._start_driver()
        timeout_s = settings_of(self._launch)[0].start_timeout_s
        if not missing:
            self._complete_time = now
        elif now > self._complete_time + timeout_s and not self._driver:
            which = f"pod{'s' if missing[1:] else ''} {', '.join(map(str, missing[:8]))}"
            raise MeshwrightError(
                f"{which} of {self._launch.nodes} did not start within {format_seconds(timeout_s)} "
                "(cluster.kubernetes.start_timeout), so the others gave their nodes back"
            )
        return None

    def _start_driver(self) -> None:
        self._members, folder = self._roster.tokens(), str(self._place.path)
        env = {**os.environ, **read_secrets(SECRETS_FOLDER), SUBMISSION_VARIABLE: folder}
        self._driver = _spawn(
            [sys.executable, "-P", "-m", "meshwright.backends.driver", folder], env
        )

    def _signal_losses(self) -> None:
        for index, token in enumerate(self._members):
            pod = self._roster.pods[index]
            if token and (pod.leaving or pod.is_lost or pod.token != token):
                what = "was told to stop" if pod.leaving else "was lost"
                if not shared_fs.exists(self._place.cancel):
                    say(f"pod {index} {what}, so the attempt ends")
                self._members = []
                self._signal(self._driver, signal.SIGTERM)
                return

    def _has_ended(self) -> bool:
        return load_outcome(self._place) is not None

    @staticmethod
    def _signal(pid: int | None, number: int) -> None:
        processes.send_signal([pid] if pid else [], number)


def _spawn(argv: Sequence[str], env: Mapping[str, str]) -> int:
    """Start a child. A stop signal waits until the child has installed its handlers."""
    return os.posix_spawn(argv[0], list(argv), env, setsid=True, setsigmask=processes.STOP_SIGNALS)


def main(folder: str) -> int:
    place, index = SubmissionDir(Path(folder)), int(os.environ["JOB_COMPLETION_INDEX"])
    try:
        return Pod(place, index).run()
    except (MeshwrightError, OSError) as error:
        with suppress(OSError):
            _TERMINATION_LOG.write_text(str(error))
        store_failure(place, Result("failed", Failure("error", str(error))), Path(SECRETS_FOLDER))
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

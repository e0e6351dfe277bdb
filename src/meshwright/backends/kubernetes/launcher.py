"""What srun is under Slurm: it has every pod start its agent, and ends when they all have ended.

The driver starts it as `python -m meshwright.backends.kubernetes.launcher ATTEMPT`.
"""

import os
import sys
from pathlib import Path

from meshwright.agent import processes
from meshwright.agent.guard import wait_for
from meshwright.agent.journal import JournalWriter
from meshwright.backends.kubernetes.roster import Roster, beat_interval_s, orders_journal
from meshwright.base.launch import load_launch
from meshwright.base.rundir import Attempt, SubmissionDir

SUBMISSION_VARIABLE = "MESHWRIGHT_KUBERNETES_SUBMISSION"


def main(folder: str) -> int:
    attempt, place = Attempt(Path(folder)), SubmissionDir(Path(os.environ[SUBMISSION_VARIABLE]))
    launch, signals = load_launch(attempt.launch), processes.Signals()
    roster, orders = Roster(place, range(launch.nodes)), JournalWriter(orders_journal(place))
    roster.update()
    waiting, failed = dict(enumerate(roster.tokens())), False
    orders.write("start", attempt=folder, tokens=roster.tokens())
    while waiting:
        wait_for([signals], beat_interval_s(launch.nodes))
        if signals.take():
            orders.write("abort", attempt=folder, grace_s=0)
            return 1
        roster.update()
        for index, token in list(waiting.items()):
            pod = roster.pods[index]
            status = pod.exits.get(folder)
            if status is not None or pod.is_lost or pod.token != token:
                del waiting[index]
            # The driver hears of a pod that leaves or is lost from the first pod, as a preemption.
            if status and not pod.leaving and not failed:
                failed = True
                print(f"the agent of pod {index} {processes.describe_status(status)}", flush=True)
                orders.write("abort", attempt=folder, grace_s=launch.grace_s)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

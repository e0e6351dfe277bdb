"""What a backend provides: a way to start one agent per node and, optionally, to track jobs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from meshwright.agent.results import Result
from meshwright.backends.script import quote_words
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import Launch
from meshwright.base.rundir import Attempt, RunDir, SubmissionDir

Env = dict[str, str]


class SchedulerError(MeshwrightError):
    """A scheduler's command did not do what was asked."""

    run: RunDir | None = None
    """The run that was being submitted."""


class QueueFull(SchedulerError):
    """A limit on the number of jobs was reached. The same submission will succeed later."""


class Refused(SchedulerError):
    """The scheduler did not take the job, and would not if asked again."""


class Outage(SchedulerError):
    """The scheduler did not answer. A submission may or may not have gone through."""


@dataclass(frozen=True)
class Submission:
    """Everything that is submitted. A dry run prints this object, and a real run sends it."""

    place: SubmissionDir
    keeper: str
    """The name of the job's `JobTracker`: `local` for a job that is a process of this machine."""
    command: tuple[str, ...]
    """Run in the run directory, where `script` is job.sh."""
    script: str
    queue: str = ""
    private: Path | None = None
    """The folder in which secrets travel, if they cannot simply be inherited."""
    launchers: Sequence[Sequence[str]] = ()
    """How the job will start its agents: srun, mpiexec or a container. For display only."""

    def text(self) -> str:
        text = f"$ {quote_words(self.command)}\n{self.script}"
        if self.launchers:
            text += "\nThe driver then starts each node's agent with:\n"
        return text + "".join(f"  {quote_words(argv)}\n" for argv in self.launchers)

    def as_json(self) -> dict[str, Any]:
        return {
            "command": list(self.command),
            "script": self.script,
            "queue": self.queue or None,
            "launchers": [list(argv) for argv in self.launchers],
        }


@dataclass(frozen=True)
class JobState:
    """A job's state as its tracker knows it. An unknown job is `ended`, without a result."""

    state: Literal["queued", "running", "ended", "unknown"]
    result: Result | None = None
    detail: str = ""


class Backend:
    """The base class of the ways to start a job on its nodes. Subclasses hold no state."""

    name: str

    def render(self, launch: Launch, place: SubmissionDir) -> Submission:
        """Return what would be submitted. It needs no scheduler, and touches no file."""
        raise NotImplementedError

    def launchers(self, launch: Launch, attempt: Attempt, private: Path | None) -> list[list[str]]:
        """Return the commands that start all agents, from inside the job; none to fork them."""
        raise NotImplementedError


class JobTracker(Backend):
    """A backend that can also query and cancel the jobs that it started."""

    batch = False
    """Whether jobs outlive their submitter, and the tracker enforces their time limit."""

    def query(self, jobs: Mapping[str, SubmissionDir]) -> dict[str, JobState]:
        """Return the state of each job id, from one query. Raises Outage."""
        raise NotImplementedError

    def cancel(self, job_id: str) -> None:
        raise NotImplementedError

    def cancel_submission(self, job_id: str, place: SubmissionDir) -> None:
        """Cancel a job. Override this where the id alone does not say which cluster has it."""
        self.cancel(job_id)

    def synchronise(self, place: SubmissionDir) -> None:
        """If the job writes elsewhere, copy its files here and a cancel request there."""

    def own_job_id(self) -> str:
        """Return the id of the job that this process is part of."""
        raise NotImplementedError


@dataclass(frozen=True)
class Interruption:
    """Why a scheduler signalled a job."""

    kind: str
    """cancelled, time_limit or preempted."""
    requeued: bool = False
    """The scheduler has already put the job back in its queue."""


class Scheduler(JobTracker):
    """The base class for a batch system, such as Slurm: submitting, finding and ending jobs."""

    batch = True
    submits_from_inside = True
    """Whether a job can submit another, as it does to get away from a bad node."""
    carries_secrets = False
    """Whether the scheduler keeps a job's secrets itself. It then gets `send_with_secrets`."""

    def environment(self, launch: Launch, env: Mapping[str, str]) -> tuple[Env, Env]:
        """Return the variables to pass to `send`, and those that the job script must source."""
        raise NotImplementedError

    def send(self, submission: Submission, env: Mapping[str, str]) -> str:
        """Submit, and return the job's id. Raises QueueFull, Refused or Outage."""
        raise NotImplementedError

    def send_with_secrets(
        self,
        submission: Submission,
        secrets: Mapping[str, str],
        carried: Mapping[str, str],
        notice: Callable[[str], None],
    ) -> str:
        """Like `send`, given the agents' secrets and the variables for the script to source."""
        raise NotImplementedError

    def find_jobs(self, places: Iterable[SubmissionDir]) -> dict[SubmissionDir, str]:
        """Return the jobs of submissions whose ids were never recorded. Raises Outage."""
        by_name = {name: job_id for job_id, name in self.own_jobs().items()}
        return {place: by_name[place.job_name] for place in places if place.job_name in by_name}

    def own_jobs(self, queue: str = "") -> dict[str, str]:
        """Return the names, by id, of this user's jobs that have not ended."""
        raise NotImplementedError

    def warns(self, launch: Launch) -> bool:
        """Return whether the job gets SIGUSR2 before its time limit. If not, it times itself."""
        return False

    def explain_signal(self, suspected: str) -> Interruption:
        """From inside the job, return why it was signalled. `suspected` is the driver's guess."""
        return Interruption(suspected)

    def requeue(self) -> bool:
        """From inside the job, put it back in the queue, if the scheduler lets us."""
        return False

    def site_name(self) -> str:
        """Return the cluster's name, under which its bad nodes are listed. Raises Outage."""
        return self.name

    def nodes_held(self, launch: Launch) -> list[str]:
        """From inside the job, return its nodes, if `launchers` can honour `target.hosts`."""
        return []

    def nodes_to_choose_from(self, launch: Launch, queue: str) -> set[str] | None:
        """Return the queue's working nodes, or None if `render` cannot honour `target.exclude`."""
        return None

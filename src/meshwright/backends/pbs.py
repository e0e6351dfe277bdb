"""PBS Pro and OpenPBS: qsub, or the interactive job that we are in, and mpiexec."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright.agent.processes import describe_status
from meshwright.agent.results import Failure, Result
from meshwright.backends import batch
from meshwright.backends.interface import Env, Interruption, JobState, Outage, Scheduler, Submission
from meshwright.backends.local import render_here
from meshwright.backends.queues import choose_queue, clock
from meshwright.backends.script import job_script
from meshwright.base.launch import Launch
from meshwright.base.private import private_folder
from meshwright.base.rundir import Attempt, SubmissionDir

_MPIEXEC = ("mpiexec", "-n", "{nodes}", "--ppn", "1")
_INDEX = ("PALS_RANKID", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_QUEUE_FULL = (
    r"would exceed .*(per-(user|project|group) limit|limit (of|on) jobs)(?! on resource)"
    r"|Maximum number of jobs"
)
_DOWN = r"cannot connect to server|Connection (refused|timed out|reset)|End of File|Communication"
_NO_HISTORY = "not configured to maintain job history"
_OF_THIS_HOST = re.compile(
    r"PBS_(?!CONF_FILE$|DEFAULT$|SERVER$)\w+|SSH_\w+|XDG_(RUNTIME_DIR|SESSION_\w+)|DBUS_\w+"
)
_NOT_CARRIED = re.compile(
    r"PBS_\w+|HOST(NAME)?|TMPDIR|DISPLAY|TERM|KRB5CCNAME|NCPUS|ENVIRONMENT|(OLD)?PWD|SHLVL|_"
    r"|(SHELL|BASH)OPTS|E?UID|PPID"
)
_EXIT_STATUS = {
    -1: ("error", "could not start it"),
    -2: ("error", "could not start it"),
    -3: ("error", "could not start it"),
    -14: ("hardware", "lost one of its nodes"),
    -20: ("hardware", "lost one of its nodes"),
    -26: ("host_oom", "ended it for using too much virtual memory"),
    -27: ("host_oom", "ended it for using too much memory"),
    -29: ("time_limit", "ended it at its time limit"),
}
_EXIT_WALLTIME, _EXIT_SIGTERM = -29, 256 + 15


class _NoHistory(Outage):
    """The server keeps no record of finished jobs, so it refuses `qstat -x`."""


class Pbs(Scheduler):
    name = "pbs"

    def render(self, launch: Launch, place: SubmissionDir) -> Submission:
        private = private_folder(place.private_name)
        if batch.uses_allocation(launch, len(_nodes_held())):
            return render_here(launch, place, private)
        batch.check_spares(launch, "mpiexec")
        queue = choose_queue(launch.target, launch.nodes_requested).name
        lines = batch.directives("#PBS", [f"-N {place.job_name}", *_options(launch, queue)])
        script = job_script(launch, place, lines, private, sources_environment=True)
        command = ("qsub", str(place.run.script))
        return Submission(place, self.name, command, script, queue, private)

    def launchers(self, launch: Launch, attempt: Attempt, private: Path | None) -> list[list[str]]:
        # The script runs on the job's first node, so one node needs no MPI.
        usual = _MPIEXEC if launch.nodes > 1 or launch.target.ray or launch.target.hosts else ()
        return batch.across_nodes(launch, attempt, private, usual, _INDEX, ["--hosts", "{hosts}"])

    def environment(self, launch: Launch, env: Mapping[str, str]) -> tuple[Env, Env]:
        sent = {k: v for k, v in batch.portable(env).items() if not _OF_THIS_HOST.fullmatch(k)}
        return sent, {k: v for k, v in sent.items() if not _NOT_CARRIED.fullmatch(k)}

    def send(self, submission: Submission, env: Mapping[str, str]) -> str:
        return batch.send(submission, env, r"^(\d+(?:\.\S+)?)\s*$", _QUEUE_FULL, _DOWN)

    def own_jobs(self, queue: str = "") -> dict[str, str]:
        user = batch.user_name()
        return {
            job_id: str(job.get("Job_Name"))
            for job_id, job in (_qstat(queue) if queue else _qstat()).items()
            if str(job.get("Job_Owner", user)).partition("@")[0] == user
            and job.get("job_state") != "F"
        }

    def query(self, jobs: Mapping[str, SubmissionDir]) -> dict[str, JobState]:
        try:
            found = _qstat("-x", *jobs)
        except _NoHistory:
            found = _qstat(*jobs)
        # qsub and qstat may spell the server's name at different lengths.
        by_number = {job_id.partition(".")[0]: job for job_id, job in found.items()}
        return {job_id: _state(by_number.get(job_id.partition(".")[0])) for job_id in jobs}

    def cancel(self, job_id: str) -> None:
        batch.ask(["qdel", job_id], harmless=_only_absent_jobs)

    def own_job_id(self) -> str:
        return batch.own_variable("PBS_JOBID")

    def explain_signal(self, suspected: str) -> Interruption:
        # PBS reruns a job by killing it outright, so SIGTERM always means the end.
        return Interruption("cancelled" if suspected == "preempted" else suspected)

    def site_name(self) -> str:
        with suppress(OSError):
            settings = Path(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf")).read_text()
            if found := re.search(r"^PBS_SERVER=([\w-]+)", settings, re.MULTILINE):
                return found[1]
        return self.name

    def nodes_held(self, launch: Launch) -> list[str]:
        return _nodes_held() if batch.can_choose_hosts(launch, "mpiexec") else []


def _options(launch: Launch, queue: str) -> list[str]:
    target = launch.target
    chunk = [str(launch.nodes_requested)]
    if target.select:
        chunk.append(batch.word("select", target.select))
    else:
        devices = launch.devices_per_node
        chunk.append(f"ncpus={target.cpus_per_node or max(devices, 1)}")
        if launch.vendor != "cpu" and devices:
            chunk.append(f"ngpus={devices}")
    resources = {"select": ":".join(chunk), "place": "scatter"}
    if target.walltime_s:
        resources["walltime"] = clock(target.walltime_s)
    resources |= target.resources
    options = [f"-l {batch.word('resources', f'{k}={v}')}" for k, v in resources.items()]
    if queue:
        options.append(f"-q {batch.word('queue', queue)}")
    if target.account:
        options.append(f"-A {batch.word('account', target.account)}")
    rerun = "y" if launch.preemption_requeues else "n"
    return [*options, f"-r {rerun}", "-S /bin/bash", "-j oe", "-o pbs.log", *target.options]


def _nodes_held() -> list[str]:
    with suppress(OSError, KeyError):
        if os.environ["PBS_JOBID"]:
            names = Path(os.environ["PBS_NODEFILE"]).read_text().split()
            return list(dict.fromkeys(names))
    return []


def _only_absent_jobs(stderr: str) -> bool:
    lines = stderr.strip().splitlines()
    return bool(lines) and all(re.search("Unknown Job Id|Job has finished", x) for x in lines)


def _qstat(*arguments: str) -> dict[str, Any]:
    options = [a for a in arguments if a.startswith("-")]
    argv = ["qstat", *options, "-f", "-F", "json", *arguments[len(options) :]]
    done = batch.ask(argv, harmless=lambda text: _NO_HISTORY in text or _only_absent_jobs(text))
    if done.returncode and _NO_HISTORY in done.stderr:
        raise _NoHistory(done.stderr.strip())
    if done.returncode and not done.stdout.strip():
        return {}
    return qstat_json(done.stdout, "Jobs")


def qstat_json(text: str, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text, strict=False).get(key, {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise Outage(f"qstat's answer is not valid JSON: {error}") from None


def _state(job: Mapping[str, Any] | None) -> JobState:
    if job is None:
        return JobState("ended")
    state, comment = job.get("job_state"), str(job.get("comment", ""))
    if state in ("Q", "H", "W", "T", "M"):
        return JobState("queued", detail=comment)
    if state not in ("F", "X"):
        return JobState("running")
    if "Exit_status" not in job:
        if re.search("terminated|deleted", comment) or not comment:
            return JobState("ended", Result("cancelled"))
        return JobState("ended", Result("failed", Failure("error", f"it never ran: {comment}")))
    status = int(job["Exit_status"])
    # Some sites report the time limit as a plain SIGTERM, and tell the rest in the comment.
    if status == _EXIT_SIGTERM and re.search("walltime", comment, re.IGNORECASE):
        status = _EXIT_WALLTIME
    if status == 0:
        return JobState("ended")
    if status == _EXIT_SIGTERM:
        return JobState("ended", Result("cancelled"))
    if status < 0:
        kind, what = _EXIT_STATUS.get(status, ("error", "ended it"))
        message = f"PBS {what} (Exit_status {status})"
    else:
        kind = "error"
        message = f"the job {describe_status(256 - status if status > 256 else status)}"
    return JobState("ended", Result("failed", Failure(kind, message, exit_status=status)))


BACKEND = Pbs()

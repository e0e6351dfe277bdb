"""Slurm: sbatch, or the allocation that we are in, and one srun step for each attempt."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from meshwright.agent.results import Failure, Result
from meshwright.backends import batch
from meshwright.backends.interface import Env, Interruption, JobState, Outage, Scheduler, Submission
from meshwright.backends.local import render_here
from meshwright.backends.queues import choose_queue, clock
from meshwright.backends.script import job_script
from meshwright.base.launch import Launch
from meshwright.base.private import private_folder
from meshwright.base.rundir import Attempt, SubmissionDir
from meshwright.base.secrets import with_credentials

# Without --overlap, a step inside another would wait for ever for resources that it shares.
_SRUN = (
    *("srun", "--nodes={nodes}", "--ntasks={nodes}", "--ntasks-per-node=1", "--overlap"),
    *("--cpu-bind=none", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=none"),
)
_INDEX = ("SLURM_PROCID", "SLURM_NODEID")
_QUEUE_FULL = r"MaxSubmitJob|GrpSubmitJobs|temporarily unable to accept job|Job queue full"
_DOWN = r"Unable to contact|Socket timed out|Zero Bytes|Communication (connection )?failure"
_ALREADY_ENDED = re.compile("Invalid job id|already complet")
# These say how to reach Slurm. All others describe the job that we are submitted from.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_QUEUED = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_FAILED = {
    "FAILED": "error",
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "host_oom",
    "NODE_FAIL": "hardware",
    "BOOT_FAIL": "hardware",
}


class Slurm(Scheduler):
    name = "slurm"

    def render(self, launch: Launch, place: SubmissionDir) -> Submission:
        private = private_folder(place.private_name)
        if batch.uses_allocation(launch, _nodes_held(launch)):
            return render_here(launch, place, private)
        batch.check_spares(launch, "srun")
        queue = choose_queue(launch.target, launch.nodes_requested).name
        options = [f"--job-name={place.job_name}", *self._options(launch, queue)]
        lines = batch.directives("#SBATCH", options)
        carries = bool(with_credentials(batch.portable(os.environ)))
        script = job_script(launch, place, lines, private, sources_environment=carries)
        output = f"--output={_literal(place.run.job_log)}"
        command = ("sbatch", "--parsable", output, str(place.run.script))
        return Submission(place, self.name, command, script, queue, private)

    def _options(self, launch: Launch, queue: str) -> list[str]:
        target, devices = launch.target, launch.devices_per_node
        options = [f"--nodes={launch.nodes_requested}", "--ntasks-per-node=1"]
        if target.spares:
            options.append("--no-kill")  # The job then outlives a node that goes down.
        # One task starts all of a node's ranks, so it must ask for all of their processors.
        if target.cpus_per_node:
            share = target.cpus_per_node * devices // launch.gpus_per_node
            options.append(f"--cpus-per-task={max(share, 1)}")
        elif not any(o.startswith(("--exclusive", "--cpus-per", "-c")) for o in target.options):
            options.append(f"--cpus-per-task={max(devices, 1)}")
        if launch.vendor != "cpu" and target.gres and devices:
            options.append(f"--gres={batch.word('gres', target.gres)}:{devices}")
        if target.segment:
            options.append(f"--segment={target.segment}")
        if queue:
            options.append(f"--partition={batch.word('queue', queue)}")
        if target.account:
            options.append(f"--account={batch.word('account', target.account)}")
        if target.walltime_s:
            options.append(f"--time={clock(target.walltime_s)}")
        if self.warns(launch):
            options.append(f"--signal=B:USR2@{int(target.warning_lead_s)}")
        requeue = launch.preemption_requeues or launch.time_limit_requeues
        options += ["--requeue" if requeue else "--no-requeue", "--open-mode=append"]
        options += target.options
        if target.exclude:  # The last such option counts, so it repeats the user's own.
            own = _option_values(target.options, "--exclude", "-x")[-1:]
            options.append(f"--exclude={','.join([*own, *target.exclude])}")
        return options

    def warns(self, launch: Launch) -> bool:
        # Slurm may signal a minute early, which a short job cannot spare.
        return (launch.target.walltime_s or 0) >= 600 and 1 <= launch.target.warning_lead_s < 65536

    def launchers(self, launch: Launch, attempt: Attempt, private: Path | None) -> list[list[str]]:
        return batch.across_nodes(launch, attempt, private, _SRUN, _INDEX, ["--nodelist={hosts}"])

    def environment(self, launch: Launch, env: Mapping[str, str]) -> tuple[Env, Env]:
        # An SBATCH_ variable would beat the script's directive, so only defaults are let through.
        target = launch.target
        stated = {
            "SBATCH_ACCOUNT": target.account,
            "SBATCH_PARTITION": target.queue or target.queues,
            "SBATCH_TIMELIMIT": target.walltime_s,
            "SBATCH_QOS": any(option.startswith(("--qos", "-q")) for option in target.options),
            "SBATCH_RESERVATION": any(option.startswith("--res") for option in target.options),
        }
        kept = {*_CLIENT_VARIABLES, *(name for name, value in stated.items() if not value)}
        ours = re.compile(r"(SLURMD?|SBATCH|SRUN|SALLOC)_")
        sent = {k: v for k, v in batch.portable(env).items() if k in kept or not ours.match(k)}
        # Slurm stores a job's environment, where its administrators and `sacct` can read it.
        carried = with_credentials(sent)
        return {k: v for k, v in sent.items() if k not in carried}, carried

    def send(self, submission: Submission, env: Mapping[str, str]) -> str:
        return batch.send(submission, env, r"^(?:Submitted batch job )?(\d+)\b", _QUEUE_FULL, _DOWN)

    def own_jobs(self, queue: str = "") -> dict[str, str]:
        where = [f"--partition={queue}"] if queue else []
        return dict(_squeue(f"--user={batch.user_name()}", *where, "--format=%i|%j", fields=2))

    def query(self, jobs: Mapping[str, SubmissionDir]) -> dict[str, JobState]:
        fields = "--format=%i|%T|%r|%j"
        rows = [
            x for ids in _job_options(jobs) for x in _squeue("--states=all", ids, fields, fields=4)
        ]
        # Slurm reuses ids, so a job of another name is ours only if it is a renamed one of ours.
        renamed = any(row[0] in jobs and row[3] != jobs[row[0]].job_name for row in rows)
        states = _states(rows, jobs, self.own_jobs() if renamed else ())
        # squeue forgets a job minutes after its end. Accounting may know more, or be off, or late.
        for ids in _job_options(job_id for job_id in jobs if job_id not in states):
            fields = "--format=JobID,State,ExitCode,JobName"
            with suppress(Outage):
                done = batch.call(["sacct", "-n", "-P", "-X", ids, fields])
                known = _states(_rows(done.stdout, 4), jobs)
                states |= {key: state for key, state in known.items() if state.state == "ended"}
        return {job_id: states.get(job_id, JobState("ended")) for job_id in jobs}

    def cancel(self, job_id: str) -> None:
        batch.ask(["scancel", job_id], _client_env(), _ALREADY_ENDED.search)

    def own_job_id(self) -> str:
        return batch.own_variable("SLURM_JOB_ID")

    def explain_signal(self, suspected: str) -> Interruption:
        shown = ""
        with suppress(Outage):
            shown = batch.call(["scontrol", "show", "job", self.own_job_id()]).stdout
        job = dict(reversed(re.findall(r"\b(JobState|Reason|Restarts|PreemptTime)=(\S+)", shown)))
        state = job.get("JobState")
        if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return Interruption("preempted", requeued=True)
        if job.get("PreemptTime", "None") != "None" or state in ("PREEMPTED", "NODE_FAIL"):
            return Interruption("preempted")
        if state == "TIMEOUT" or job.get("Reason") == "TimeLimit":
            return Interruption("time_limit")
        return Interruption("cancelled" if state in ("COMPLETING", "CANCELLED") else suspected)

    def requeue(self) -> bool:
        with suppress(Outage):
            if batch.call(["scontrol", "requeue", self.own_job_id()]).returncode == 0:
                return True
        # A requeue signals every process of the job, and may catch scontrol before it has exited.
        return self.explain_signal("preempted").requeued

    def site_name(self) -> str:
        if name := os.environ.get("SLURM_CLUSTER_NAME"):
            return name
        shown = batch.ask(["scontrol", "show", "config"]).stdout
        found = re.search(r"^ClusterName *= *(\S+)", shown, re.MULTILINE)
        return found[1] if found else self.name

    def nodes_held(self, launch: Launch) -> list[str]:
        if not batch.can_choose_hosts(launch, "srun"):
            return []
        # Unlike SLURM_JOB_NODELIST, this answer lacks the nodes that have gone down.
        rows = _squeue(f"--jobs={self.own_job_id()}", "--format=%N", fields=1)
        return _host_names(rows[0][0]) if rows else []

    def nodes_to_choose_from(self, launch: Launch, queue: str) -> set[str] | None:
        options = launch.target.options
        if _option_values(options, "--nodelist", "-w"):
            return None
        queue = "".join(_option_values(options, "--partition", "-p")[-1:]) or queue
        queue = queue or os.environ.get("SBATCH_PARTITION", "")
        env = {k: v for k, v in os.environ.items() if not k.startswith("SINFO_")}
        argv = ["sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%T|%G"]
        kind = launch.target.gres if launch.vendor != "cpu" and launch.devices_per_node else ""
        usable = {
            name
            for name, partition, state, gres in _rows(batch.ask(argv, env).stdout, 4)
            if (partition.rstrip("*") in queue.split(",") if queue else partition.endswith("*"))
            and not re.match("down|drain|fail|inval", state)
            and kind in gres
        }
        own = _option_values(options, "--exclude", "-x")
        return usable - set(_host_names(own[-1]) if own else ())


def _option_values(options: Iterable[str], long: str, short: str) -> list[str]:
    """Return the values that the user's own sbatch options give to one of them."""
    pattern = rf"(?:^| )(?:{long}[= ]+|{short} *)['\"]?([^\s'\"]+)"
    return [value for option in options for value in re.findall(pattern, option)]


def _host_names(expression: str) -> list[str]:
    """Return the names in a list such as `n[1-3],gpu7`."""
    return batch.ask(["scontrol", "show", "hostnames", expression]).stdout.split()


def _nodes_held(launch: Launch) -> int:
    """Return how many nodes of the allocation around us could serve the launch."""
    if "SLURM_JOB_ID" not in os.environ:
        return 0
    nodes = os.environ.get("SLURM_JOB_NUM_NODES") or os.environ.get("SLURM_NNODES", "")
    wants_gpus = launch.vendor != "cpu" and launch.target.gres.startswith("gpu")
    # Only on one of its nodes does Slurm say what each has.
    gpus = os.environ.get("SLURM_GPUS_ON_NODE", "0" if "SLURMD_NODENAME" in os.environ else "")
    too_few = wants_gpus and gpus.isdecimal() and int(gpus) < launch.devices_per_node
    return int(nodes) if nodes.isdecimal() and not too_few else 0


def _literal(path: Path) -> str:
    """Escape a file pattern. With a backslash anywhere in it, Slurm leaves `%` alone."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _client_env() -> Env:
    """Return our environment without the filters that a user may keep for their own queries."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}


def _job_options(job_ids: Iterable[str]) -> list[str]:
    """Return `--jobs` options: one, unless it would pass Linux's 128 KiB for an argument."""
    ids = list(job_ids)
    return [f"--jobs={','.join(ids[i : i + 10_000])}" for i in range(0, len(ids), 10_000)]


def _squeue(*options: str, fields: int) -> list[list[str]]:
    # SQUEUE_ALL shows jobs in hidden partitions too.
    env = _client_env() | {"SQUEUE_ALL": "1"}
    done = batch.ask(["squeue", "--noheader", *options], env, lambda text: "Invalid job id" in text)
    rows = _rows(done.stdout, fields)
    if done.stdout.strip() and not rows:  # Taken for an empty queue, it would make jobs `lost`.
        raise Outage(f"squeue's answer is not in the format asked for: {done.stdout[:200]!r}")
    return rows


def _rows(text: str, fields: int) -> list[list[str]]:
    rows = [line.strip().split("|", fields - 1) for line in text.splitlines()]
    return [row for row in rows if len(row) == fields]


def _states(
    rows: list[list[str]], jobs: Mapping[str, SubmissionDir], own_ids: Collection[str] = ()
) -> dict[str, JobState]:
    return {
        job_id: _state(state.partition(" ")[0], detail)
        for job_id, state, detail, name in rows
        if job_id in jobs and (name == jobs[job_id].job_name or job_id in own_ids)
    }


def _state(state: str, detail: str) -> JobState:
    if state in _QUEUED:
        return JobState("queued", detail="" if detail == "None" else detail)
    if state in _FAILED:
        failure = Failure(_FAILED[state], f"Slurm ended the job as {state} ({detail})")
        return JobState("ended", Result("failed", failure))
    if state == "CANCELLED":
        return JobState("ended", Result("cancelled"))
    return JobState("ended" if state == "COMPLETED" else "running")


BACKEND = Slurm()

"""The `kubernetes` backend: sending a Job through kubectl, and asking what has become of it."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from meshwright.backends import batch
from meshwright.backends.interface import (
    Env,
    JobState,
    Outage,
    Refused,
    Scheduler,
    SchedulerError,
    Submission,
)
from meshwright.backends.kubernetes import manifests, volume
from meshwright.backends.kubernetes.kubectl import Kubectl, Manifest
from meshwright.backends.kubernetes.states import job_state, phase, store_failure
from meshwright.backends.kubernetes.volume import JobAddress, Upload, load_address
from meshwright.backends.queues import choose_queue
from meshwright.backends.script import job_script, quote, quote_words
from meshwright.base.errors import InputError
from meshwright.base.launch import Kubernetes, Launch
from meshwright.base.private import ENVIRONMENT, private_texts
from meshwright.base.rundir import Attempt, SubmissionDir
from meshwright.base.secrets import with_credentials

_SLUG_LENGTH = 44
"""With its random part and a pod's index, a Job's name must fit a host name's 63 characters."""


@dataclass(frozen=True, kw_only=True)
class KubernetesSubmission(Submission):
    """A Job, with what has to be on the volume before it starts."""

    job: Manifest
    address: JobAddress
    settings: Kubernetes
    uploads: Sequence[Upload]

    def shown(self) -> list[Manifest]:
        """Return the manifests in the order in which they are sent, less the Secret's values."""
        secret = manifests.secret_manifest(self.address.name, "(the Job's uid)", {})
        return [self.address.access, self.job, secret]

    def text(self) -> str:
        from io import StringIO

        from ruamel.yaml import YAML

        yaml, documents = YAML(), StringIO()
        yaml.explicit_start, yaml.width = True, 1000
        yaml.dump_all(json.loads(json.dumps(self.shown())), documents)
        return (
            f"$ {quote_words(self.command)}\n"
            "# The access pod, unless one is running; the job; and its Secret, without the data.\n"
            f"{documents.getvalue()}\nEach pod runs job.sh:\n{self.script}"
        )

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"manifests": self.shown()}


class KubernetesScheduler(Scheduler):
    name = "kubernetes"
    carries_secrets = True
    submits_from_inside = False

    def render(self, launch: Launch, place: SubmissionDir) -> Submission:
        settings, container = manifests.settings_of(launch)
        queue = choose_queue(launch.target, launch.nodes).name
        slug = re.sub("[^a-z0-9]+", "-", place.run.id.lower())[:_SLUG_LENGTH].strip("-")
        name = f"{slug or 'run'}-{os.urandom(5).hex()}"
        folder, uploads = volume.run_folder(launch, place, name), volume.uploads(launch)
        mounts = volume.mounts(launch, place.run, folder, uploads)
        job = manifests.job_manifest(launch, place, name, queue, mounts)
        kubectl, access = (
            Kubectl(settings.context, settings.namespace),
            manifests.access_manifest(launch),
        )
        return KubernetesSubmission(
            place,
            self.name,
            tuple(kubectl.command("create", "--filename=-")),
            _pod_script(launch, place, container.python),
            queue,
            job=job,
            address=JobAddress(
                name, kubectl, str(place.run.path), folder, access, container.python
            ),
            settings=settings,
            uploads=uploads,
        )

    def launchers(self, launch: Launch, attempt: Attempt, private: Path | None) -> list[list[str]]:
        _, container = manifests.settings_of(launch)
        module = "meshwright.backends.kubernetes.launcher"
        return [[container.python, "-P", "-m", module, str(attempt.path)]]

    def environment(self, launch: Launch, env: Mapping[str, str]) -> tuple[Env, Env]:
        return {}, _credentials(env)

    def send_with_secrets(
        self,
        submission: Submission,
        secrets: Mapping[str, str],
        carried: Mapping[str, str],
        notice: Callable[[str], None],
    ) -> str:
        if not isinstance(submission, KubernetesSubmission):
            raise TypeError("expected a submission that this backend rendered")
        if not shutil.which("kubectl"):
            raise Refused(
                "kubectl is not installed on this machine",
                remedy="Install it, or see what would be sent with --dry-run.",
            )
        place, settings = submission.place, submission.settings
        kubectl = submission.address.kubectl.pinned()
        address = replace(submission.address, kubectl=kubectl)
        _check_claim(kubectl, settings.volume)
        volume.save_address(address, place)
        with address.access_pod(settings.start_timeout_s, notice).session() as far:
            volume.send_files(far, address, place, submission.uploads, settings, notice)
        uid = kubectl.create(submission.job)["uid"]
        files = {name: os.fsencode(text) for name, text in private_texts(secrets, carried).items()}
        try:
            kubectl.create(manifests.secret_manifest(address.name, uid, files))
        except BaseException:  # Its pods would hold their devices, and wait for ever.
            with suppress(SchedulerError):
                kubectl.delete_job(address.name)
            raise
        return address.name

    def find_jobs(self, places: Iterable[SubmissionDir]) -> dict[SubmissionDir, str]:
        # A Job that has ended may be gone, and then only the volume shows that it ran.
        addresses = {place: address for place in places if (address := load_address(place))}
        found = {}
        for place, address in addresses.items():
            try:
                if not (is_listed := address.kubectl.get("jobs", address.name) is not None):
                    _exchange({place: address}, ())
            except Refused as error:
                raise Outage(error.message) from None
            if is_listed or place.pods.exists():
                found[place] = address.name
        return found

    def query(self, jobs: Mapping[str, SubmissionDir]) -> dict[str, JobState]:
        by_cluster: dict[Kubectl, dict[SubmissionDir, JobAddress]] = defaultdict(dict)
        states = {}
        for job_id, place in jobs.items():
            try:
                address = load_address(place)
            except InputError as error:
                states[job_id] = JobState("unknown", detail=str(error))
                continue
            if address is None:
                states[job_id] = JobState("unknown", detail=f"{place.address} is missing")
            elif address.is_gone:
                states[job_id] = job_state(None, [], dict)
            else:
                by_cluster[address.kubectl][place] = address
        for kubectl, addresses in by_cluster.items():
            try:
                states |= _query(kubectl, addresses)
            except SchedulerError as error:
                unknown = JobState("unknown", detail=error.message)
                states |= {address.name: unknown for address in addresses.values()}
        return states

    def synchronise(self, place: SubmissionDir) -> None:
        if address := load_address(place):
            with suppress(SchedulerError):  # A job can be cancelled without its access pod.
                _exchange({place: address}, ())

    def cancel_submission(self, job_id: str, place: SubmissionDir) -> None:
        if address := load_address(place):
            address.kubectl.delete_job(job_id)

    def nodes_to_choose_from(self, launch: Launch, queue: str) -> set[str] | None:
        settings, _ = manifests.settings_of(launch)
        labels = ",".join(f"{key}={value}" for key, value in settings.node_selector.items())
        try:
            nodes = Kubectl(settings.context).items("nodes", f"--selector={labels}")
        except Refused as error:
            raise Outage(error.message) from None
        resource = manifests.device_resource(launch)
        return {
            node["metadata"]["name"]
            for node in nodes
            if not node["spec"].get("unschedulable")
            and (not resource or node["status"].get("allocatable", {}).get(resource, "0") != "0")
        }

    def own_job_id(self) -> str:
        return batch.own_variable(manifests.JOB_VARIABLE)

    def requeue(self) -> bool:
        return True  # The first pod starts the driver again, once every pod is back.


def _credentials(env: Mapping[str, str]) -> Env:
    """Return the variables with a secret inside, less proxies, which suit only this network."""
    return {k: v for k, v in with_credentials(env).items() if not k.lower().endswith("_proxy")}


def _pod_script(launch: Launch, place: SubmissionDir, python: str) -> str:
    own_log = f'{quote(place.run.path / "job")}."$JOB_COMPLETION_INDEX".log'
    first_lines = [
        f'[ "$JOB_COMPLETION_INDEX" = 0 ] || exec >>{own_log} 2>&1',
        f"[ ! -e {quote(place.outcome)} ] || exit 0",
        f'export PYTHONPATH={manifests.IMPORT_FOLDER}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]
    if _credentials(os.environ):
        carried = f"{manifests.SECRETS_FOLDER}/{ENVIRONMENT}"
        first_lines.append(f"[ ! -e {carried} ] || . {carried}")
    return job_script(
        launch,
        place,
        ["# Every pod of the Job runs this script."],
        None,
        first_lines=first_lines,
        python=python,
        module="meshwright.backends.kubernetes.pod",
    )


def _check_claim(kubectl: Kubectl, name: str) -> None:
    claim = kubectl.get("persistentvolumeclaims", name)
    where = f" in the namespace {kubectl.namespace}" if kubectl.namespace else ""
    if claim is None:
        listing = quote_words(kubectl.command("get", "pvc"))
        raise Refused(
            f"there is no volume claim {name!r}{where}",
            remedy=f"Set cluster.volume to one that `{listing}` lists.",
        )
    if "ReadWriteMany" not in (modes := claim["spec"].get("accessModes", [])):
        raise Refused(
            f"the volume claim {name!r} is {', '.join(modes)}, so nodes cannot share it",
            remedy="Set cluster.volume to a ReadWriteMany claim.",
        )


def _query(kubectl: Kubectl, addresses: Mapping[SubmissionDir, JobAddress]) -> dict[str, JobState]:
    """Return the states of jobs in one namespace, and bring their mirrors up to date."""
    jobs, pods = {}, defaultdict(list)
    for item in kubectl.items("jobs,pods", f"--selector={manifests.JOB_LABEL}"):
        name = item["metadata"]["labels"][manifests.JOB_LABEL]
        if item["kind"] == "Job":
            jobs[name] = item
        else:
            pods[name].append(item)
    warnings = cache(kubectl.warnings)
    states = {
        a.name: job_state(jobs.get(a.name), pods[a.name], warnings) for a in addresses.values()
    }
    ended = [place for place, address in addresses.items() if states[address.name].state == "ended"]
    written = {
        place: address
        for place, address in addresses.items()
        if place in ended or any(phase(pod) != "Pending" for pod in pods[address.name])
    }
    try:
        _exchange(written, ended)
    except SchedulerError as error:
        detail = f"its files could not be copied: {error.message}"
        for place, address in written.items():
            if address.run_folder:
                state = "unknown" if place in ended else states[address.name].state
                states[address.name] = JobState(state, detail=detail)
        return states
    for place in ended:
        name = addresses[place].name
        result = states[name].result
        if result and name in jobs and "deletionTimestamp" not in jobs[name]["metadata"]:
            store_failure(place, result)
        elif name not in jobs and not pods[name]:
            with suppress(OSError):
                volume.save_address(replace(addresses[place], is_gone=True), place)
    return states


def _exchange(
    addresses: Mapping[SubmissionDir, JobAddress], ended: Sequence[SubmissionDir]
) -> None:
    """Update the mirrors among these runs, with one session for each access pod."""
    by_pod = defaultdict(list)
    for place, address in addresses.items():
        if address.run_folder:
            by_pod[address.access["metadata"]["labels"][manifests.ACCESS_LABEL]].append(place)
    for places in by_pod.values():
        with addresses[places[0]].access_pod().session() as far:
            for place in places:
                volume.exchange(far, addresses[place], place, ended=place in ended)


BACKEND = KubernetesScheduler()

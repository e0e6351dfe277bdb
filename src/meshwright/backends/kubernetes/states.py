"""Reading the state of a job from its Job and its pods, and naming why a pod does not run."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from meshwright.agent.results import Failure, Result, save_result
from meshwright.backends.end_notice import EndNotice
from meshwright.backends.interface import JobState
from meshwright.backends.kubernetes.kubectl import Manifest
from meshwright.backends.kubernetes.manifests import CONTAINER, TERMINATED_STATUS
from meshwright.backends.outcome import load_outcome
from meshwright.base import shared_fs
from meshwright.base.errors import InputError
from meshwright.base.rundir import SubmissionDir

Warnings = Callable[[], Mapping[str, str]]
"""Returns the latest warning about each object, by uid. It is called only if one is needed."""

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_USUAL_REASONS = ("ContainerCreating", "PodInitializing")
_FAILURE_KINDS = {"OOMKilled": "host_oom", "DeadlineExceeded": "time_limit", "Evicted": "preempted"}
_GONE = Failure("error", "its Job is no longer in the cluster, and left no result")


class Obstacle(NamedTuple):
    """Why a pod does not run: it is `starting`, `held` by the cluster, or `broken` as it is."""

    kind: Literal["starting", "held", "broken"]
    text: str


def job_state(job: Manifest | None, pods: Sequence[Manifest], warnings: Warnings) -> JobState:
    running = [pod for pod in pods if phase(pod) == "Running"]
    if job is None or "deletionTimestamp" in job["metadata"]:
        if running:
            return JobState("running", detail="its pods are stopping")
        return JobState("ended", Result("failed", _GONE))
    if _condition(job, "Complete"):
        return JobState("ended")
    if failed := _condition(job, "Failed"):
        return JobState("ended", Result("failed", _failure(failed, pods)))
    if _condition(job, "FailureTarget") or any(phase(pod) == "Succeeded" for pod in pods):
        return JobState("running")
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        detail = f"Kueue has not admitted it from {queue}" if queue else "its Job is suspended"
        return JobState("queued", detail=detail)
    wanted = job["spec"]["completions"]
    if len(running) >= wanted:
        return JobState("running")
    started = f"{len(running)} of {wanted} pods run; " if running else ""
    return JobState("queued", detail=started + obstacle(job, pods, warnings).text)


def obstacle(job: Manifest, pods: Sequence[Manifest], warnings: Warnings) -> Obstacle:
    """Return the gravest reason why one of a Job's pods does not run."""
    if failed := _condition(job, "Failed"):
        return Obstacle("broken", _failure(failed, pods).message)
    found = [_of_pod(pod, warnings) for pod in pods if phase(pod) == "Pending"]
    if found:
        return min(found, key=lambda each: ("broken", "held", "starting").index(each.kind))
    if refusal := warnings().get(job["metadata"]["uid"]):
        return Obstacle("held", f"a pod cannot be created: {refusal}")
    if job["spec"].get("suspend"):
        return Obstacle("held", "its Job is suspended")
    return Obstacle("starting", "a pod has yet to be created")


def store_failure(place: SubmissionDir, result: Result, secrets: Path | None = None) -> None:
    """Store and announce the end of a job that has no outcome. Kubernetes soon forgets why."""
    with suppress(OSError, InputError):
        if not (load_outcome(place) or shared_fs.exists(place.cancel)):
            notice = EndNotice(place, secrets)
            is_ours_to_tell = notice.claim(is_job=False)
            save_result(result, place.outcome)
            if is_ours_to_tell:
                notice.send(result.state, result.failure, partial(print, file=sys.stderr))


def phase(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _of_pod(pod: Manifest, warnings: Warnings) -> Obstacle:
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        why = unscheduled.get("message", "").partition(" preemption:")[0]
        why = why.removesuffix(" no new claims to deallocate,")
        return Obstacle("held", f"a pod cannot be scheduled: {why}")
    for status in _container_statuses(pod):
        waiting = status["state"].get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason in _IMAGE_REASONS:
            return Obstacle("broken", f"the image {status['image']} cannot be pulled: {message}")
        if reason and reason not in _USUAL_REASONS:
            return Obstacle("broken", f"a container cannot start: {reason}: {message}")
    warning = warnings().get(pod["metadata"]["uid"])
    return Obstacle("starting", f"a pod is starting: {warning}" if warning else "a pod is starting")


def _failure(condition: Manifest, pods: Sequence[Manifest]) -> Failure:
    """Return the failure of the pod that ended the Job. The others were only stopped with it."""
    for pod in pods:
        ours = [each for each in _container_statuses(pod) if each["name"] == CONTAINER]
        ended = ours[0]["state"].get("terminated", {}) if ours else {}
        status, own_reason = ended.get("exitCode"), pod.get("status", {}).get("reason")
        stopped = _condition(pod, "DisruptionTarget") or status == TERMINATED_STATUS
        if phase(pod) == "Failed" and (own_reason == "DeadlineExceeded" or not stopped):
            reason = own_reason or ended.get("reason", "Error")
            why = ended.get("message") or pod["status"].get("message") or f"exit status {status}"
            message = f"the pod {pod['metadata']['name']} ended as {reason}: {why.strip()}"
            kind = _FAILURE_KINDS.get(reason, "error")
            return Failure(kind, message, node=pod["spec"].get("nodeName"))
    kind = _FAILURE_KINDS.get(condition.get("reason", ""), "error")
    return Failure(kind, f"Kubernetes ended the job: {condition.get('message')}")


def _container_statuses(pod: Manifest) -> list[Any]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _condition(item: Manifest, kind: str, status: str = "True") -> Manifest | None:
    conditions = item.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)

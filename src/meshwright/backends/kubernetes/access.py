"""Reaching the volume from the user's machine, through `kubectl exec` into an access pod."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from meshwright.backends.interface import Outage, Refused, SchedulerError
from meshwright.backends.kubernetes.kubectl import Kubectl, Manifest, error_from
from meshwright.backends.kubernetes.manifests import ACCESS_LABEL, ACCESS_SESSION, CONTAINER
from meshwright.backends.kubernetes.states import obstacle, phase
from meshwright.base.errors import MeshwrightError
from meshwright.base.units import format_seconds
from meshwright.transport.session import FarSession, Transport, Unreachable, connect

Notice = Callable[[str], None]

_QUIET_S = 10
_HELD_S = 8
"""How long the cluster may hold the access pod back before that is reported."""


class AccessPod(Transport):
    """The pod of `access_manifest`. One that is running already is used again."""

    name = "the volume's access pod"

    def __init__(
        self, kubectl: Kubectl, manifest: Manifest, python: str, wait_s: float, notice: Notice
    ) -> None:
        self._kubectl, self._manifest = kubectl, manifest
        self._python, self._wait_s, self._notice = python, wait_s, notice

    @contextmanager
    def shell(self) -> Iterator[list[str]]:
        session = (self._python, "-I", "-S", "-c", ACCESS_SESSION)
        pod = self._running_pod()
        yield self._kubectl.command("exec", "--stdin", "-c", CONTAINER, pod, "--", *session)

    @contextmanager
    def session(self) -> Iterator[FarSession]:
        """Open a session, in which every failure is raised as Refused or Outage."""
        try:
            with connect(self) as far:
                yield far
        except Unreachable as error:
            raise error_from(error.message) from None
        except SchedulerError:
            raise
        except MeshwrightError as error:
            remedy = "If the image's user may not write there, set fsGroup in the patch."
            raise Refused(error.message, remedy=remedy) from None

    def _running_pod(self) -> str:
        selector = f"--selector={ACCESS_LABEL}={self._manifest['metadata']['labels'][ACCESS_LABEL]}"
        started = free_since = time.monotonic()
        name, pause_s, has_told = "", 0.3, False
        while True:
            items = self._kubectl.items("jobs,pods", selector)
            items = [item for item in items if "deletionTimestamp" not in item["metadata"]]
            pods = [item for item in items if item["kind"] == "Pod"]
            if running := [pod for pod in pods if phase(pod) == "Running"]:
                return str(running[0]["metadata"]["name"])
            jobs = {item["metadata"]["name"]: item for item in items if item["kind"] == "Job"}
            jobs = {key: job for key, job in jobs.items() if not job["status"].get("succeeded")}
            name = name or next(
                (key for key, job in jobs.items() if not job["status"].get("failed")), ""
            )
            if name not in jobs:
                name = self._kubectl.create(self._manifest)["name"]
            else:
                own = [pod for pod in pods if pod["metadata"]["labels"].get("job-name") == name]
                found, now = obstacle(jobs[name], own, self._kubectl.warnings), time.monotonic()
                free_since = free_since if found.kind == "held" else now
                if found.kind == "broken" or now - free_since > _HELD_S:
                    with suppress(SchedulerError):
                        self._kubectl.delete_job(name)
                    raise Refused(f"{self.name} did not start: {found.text}")
                if now - started > self._wait_s:
                    waited = format_seconds(self._wait_s)
                    raise Outage(f"{self.name}, {name}, is not up after {waited}: {found.text}")
                if now - started > _QUIET_S and not has_told:
                    has_told = True
                    self._notice(f"waiting for {self.name}, which may have to pull the image")
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.2, 3)

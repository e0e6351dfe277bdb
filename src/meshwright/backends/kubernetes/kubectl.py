"""Calling the system's kubectl, so that the user's own configuration and login apply."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.backends import batch
from meshwright.backends.interface import Outage, Refused, SchedulerError

Manifest = dict[str, Any]

# After any other error, the request may or may not have reached the cluster.
_REFUSAL = re.compile(
    r"\((Forbidden|Invalid|BadRequest|NotFound|AlreadyExists|Unauthorized)\)| is invalid\b"
    r"|denied the request|must be logged in|context .*(does not exist|not found)"
)


@dataclass(frozen=True)
class Kubectl:
    """One namespace of one cluster. An empty field leaves the choice to kubectl."""

    context: str = ""
    namespace: str = ""

    def command(self, *arguments: str) -> list[str]:
        options = [f"--{name}={value}" for name, value in vars(self).items() if value]
        return ["kubectl", *options, *arguments]

    def run(self, *arguments: str, stdin: str = "") -> str:
        """Return what a command prints. Raises Refused or Outage."""
        done = batch.call(self.command(*arguments), stdin=stdin)
        if done.returncode:
            raise error_from(done.stderr)
        return done.stdout

    def pinned(self) -> "Kubectl":
        """Name the current context and namespace, which the user may switch while a job runs."""
        done = batch.call(self.command("config", "view", "--minify", "--output=json"))
        if done.returncode:  # Inside a pod, kubectl works without any configuration.
            return self
        (current,) = _parsed(done.stdout)["contexts"]
        namespace = self.namespace or current["context"].get("namespace", "default")
        return Kubectl(current["name"], namespace)

    def create(self, manifest: Mapping[str, Any]) -> Manifest:
        """Create an object, and return its metadata. It travels on standard input."""
        printed = self.run("create", "--filename=-", "--output=json", stdin=json.dumps(manifest))
        metadata: Manifest = _parsed(printed)["metadata"]
        return metadata

    def get(self, kind: str, name: str) -> Manifest | None:
        printed = self.run("get", f"{kind}/{name}", "--ignore-not-found", "--output=json")
        return _parsed(printed) if printed.strip() else None

    def items(self, kinds: str, *options: str) -> list[Manifest]:
        found: list[Manifest] = _parsed(self.run("get", kinds, *options, "--output=json"))["items"]
        return found

    def warnings(self) -> dict[str, str]:
        """Return the latest warning about each object, by its uid, if we may read events."""
        try:
            events = self.items("events", "--field-selector=type=Warning")
        except Refused:
            return {}
        events.sort(key=lambda event: event.get("lastTimestamp") or "")
        return {e["involvedObject"].get("uid", ""): e.get("message", "") for e in events}

    def delete_job(self, name: str) -> None:
        """Delete a Job with its pods and its Secret. It stays listed until its pods have ended."""
        options = ("--cascade=foreground", "--wait=false", "--ignore-not-found")
        self.run("delete", f"jobs/{name}", *options)


def error_from(printed: str) -> SchedulerError:
    """Return the error for what a failed kubectl printed, less its own log's lines."""
    lines = [line for line in printed.splitlines() if not re.match(r"[IWE]\d{4} |Warning: ", line)]
    text = " ".join(lines).strip()[-2000:] or "kubectl failed without a message"
    if not _REFUSAL.search(text):
        return Outage(text)
    remedy = ""
    if re.search(r"cannot \w+ resource", text):
        remedy = "docs/kubernetes.md lists the permissions to ask your administrator for."
    return Refused(f"Kubernetes refused: {text}", remedy=remedy)


def _parsed(printed: str) -> Manifest:
    try:
        document: Manifest = json.loads(printed)
    except ValueError:
        raise Outage(f"kubectl's answer is not JSON: {printed[:200]!r}") from None
    return document

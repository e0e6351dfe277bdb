"""The objects that are sent to Kubernetes: a run's Job, its Secret, and the access pod's Job."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.backends.bad_nodes import lists_root
from meshwright.backends.kubernetes.kubectl import Manifest
from meshwright.base.errors import InputError
from meshwright.base.launch import Container, Kubernetes, Launch
from meshwright.base.rundir import SubmissionDir
from meshwright.base.vendors import VENDORS

CONTAINER = "meshwright"
JOB_LABEL = "meshwright/job"
ACCESS_LABEL = "meshwright/access"
OURS = "app.kubernetes.io/managed-by=meshwright"
JOB_VARIABLE = "MESHWRIGHT_KUBERNETES_JOB"
NODE_VARIABLE = "MESHWRIGHT_NODE"
SECRETS_FOLDER = "/meshwright/secrets"
IMPORT_FOLDER = "/meshwright/python"
ACCESS_ROOT = "/meshwright/volume"
"""Where the access pod sees the volume."""
BAD_NODES = "bad-nodes"
TERMINATED_STATUS = 143
"""A pod that exits with this status was told to stop, and is replaced."""
KEPT_S = 120
"""How long a Job that has ended, and so its Secret, stays in the cluster."""

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_SHUTDOWN_S = 40
"""What agents and the driver may need, after the ranks' grace period, to store the result."""
_ACCESS_IDLE_S, _ACCESS_LIFE_S = 300, 86400
_IN_USE = "/meshwright/access/in-use"
# Each session holds a shared lock. The pod ends once none has held it for a while.
_ACCESS_MAIN = f"""\
import fcntl, os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
with open({_IN_USE!r}, "a") as file:
    while time.time() - os.stat(file.name).st_mtime < {_ACCESS_IDLE_S}:
        time.sleep(5)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            os.utime(file.name)
"""
ACCESS_SESSION = f"""\
import fcntl, os, sys
held = os.dup2(os.open({_IN_USE!r}, os.O_RDWR | os.O_CREAT), 9)
fcntl.flock(held, fcntl.LOCK_SH)
os.utime(held)
os.environ["PATH"] = os.path.dirname(sys.executable) + ":" + os.environ.get("PATH", os.defpath)
os.execv("/bin/sh", ["sh"])
"""


class Mount(NamedTuple):
    """A folder or file of the volume, and the path at which pods see it."""

    in_volume: str
    path: str


def settings_of(launch: Launch) -> tuple[Kubernetes, Container]:
    if launch.target.kubernetes is None or launch.target.container is None:
        raise InputError(
            "the backend `kubernetes` needs cluster.volume and cluster.container.image"
        )
    return launch.target.kubernetes, launch.target.container


def job_manifest(
    launch: Launch, place: SubmissionDir, name: str, queue: str, mounts: Sequence[Mount]
) -> Manifest:
    """Return the Indexed Job of a submission, with one pod for each node."""
    settings, _ = settings_of(launch)
    labels = _labels("job") | {JOB_LABEL: name}
    queued = {"kueue.x-k8s.io/queue-name": queue} if queue else {}
    replaced: list[Manifest] = [
        {"onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {
            "onExitCodes": {
                "containerName": CONTAINER,
                "operator": "In",
                "values": [TERMINATED_STATUS],
            }
        },
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": launch.nodes,
        "parallelism": launch.nodes,
        "suspend": bool(queue),
        # Restarts are the driver's to count, so any other failure of a pod ends the Job.
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [{"action": "Ignore", **rule} for rule in replaced]},
        "ttlSecondsAfterFinished": KEPT_S,
        "template": {
            "metadata": {
                "labels": labels,
                "annotations": {
                    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                    "karpenter.sh/do-not-disrupt": "true",
                },
            },
            "spec": _job_pod(launch, place, name, mounts),
        },
    }
    metadata = {"name": name, "labels": labels | queued}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
    patched: Manifest = merged(job, settings.patch)
    _check_patched(patched, job)
    if launch.target.exclude:
        _avoid(launch.target.exclude, patched["spec"]["template"]["spec"])
    return patched


def _avoid(nodes: Sequence[str], pod: Manifest) -> None:
    """Keep a pod off these nodes. A patch's own terms are alternatives, so each is narrowed."""
    required = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    terms = required.setdefault(_REQUIRED, {}).setdefault("nodeSelectorTerms", [{}])
    for term in terms:
        # A requirement on a field takes exactly one value.
        term["matchFields"] = term.get("matchFields", []) + [
            {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes
        ]


def _job_pod(launch: Launch, place: SubmissionDir, name: str, mounts: Sequence[Mount]) -> Manifest:
    settings, _ = settings_of(launch)
    pod = _common_pod(launch)
    (container,) = pod["containers"]
    container |= {
        "command": ["bash", literal(str(place.run.script))],
        "env": [
            {"name": JOB_VARIABLE, "value": name},
            {
                "name": "MESHWRIGHT_BAD_NODES",
                "value": literal(str(bad_node_lists(settings, place))),
            },
            _from_field("MESHWRIGHT_HOST", "status.podIP"),
            _from_field(NODE_VARIABLE, "spec.nodeName"),
        ],
        "resources": _resources(launch),
    }
    container["volumeMounts"] += [
        {"name": "volume", "mountPath": settings.mount},
        *({"name": "volume", "mountPath": m.path, "subPath": m.in_volume} for m in mounts),
        {"name": "shared-memory", "mountPath": "/dev/shm"},
        {"name": "secrets", "mountPath": SECRETS_FOLDER, "readOnly": True},
    ]
    limit = {"sizeLimit": str(settings.shared_memory_bytes)} if settings.shared_memory_bytes else {}
    pod["volumes"] += [
        {"name": "shared-memory", "emptyDir": {"medium": "Memory", **limit}},
        {"name": "secrets", "secret": {"secretName": name}},
    ]
    if settings.rdma:  # RDMA pins memory, far past a container's default limit.
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    if settings.node_selector:
        pod["nodeSelector"] = dict(settings.node_selector)
    if launch.nodes > 1:
        apart = {
            "labelSelector": {"matchLabels": {JOB_LABEL: name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        pod["affinity"] = {"podAntiAffinity": {_REQUIRED: [apart]}}
    pod["terminationGracePeriodSeconds"] = ceil(launch.checkpoint_grace_s) + _SHUTDOWN_S
    if walltime_s := launch.target.walltime_s:
        # The driver keeps the time limit, which starts anew at each requeue. This is a backstop.
        starts = 1 + launch.preemption_requeues + launch.time_limit_requeues
        each_s = walltime_s + settings.start_timeout_s + pod["terminationGracePeriodSeconds"]
        pod["activeDeadlineSeconds"] = min(ceil(starts * each_s), 2**31 - 1)
    return pod


def bad_node_lists(settings: Kubernetes, place: SubmissionDir) -> Path:
    """Return where a job lists bad nodes: in the user's own lists, if pods can see those."""
    own = lists_root()
    is_shared = settings.mounted_here and own.is_relative_to(settings.mount)
    return own if is_shared else place.pods / BAD_NODES


def _common_pod(launch: Launch) -> Manifest:
    """Return what a job's pods share with the access pod."""
    settings, container = settings_of(launch)
    volumes: list[Manifest] = [
        {"name": "volume", "persistentVolumeClaim": {"claimName": settings.volume}}
    ]
    mounts = []
    for number, mount in enumerate(container.mounts):
        on_node, inside, options = [*mount.split(":"), "", ""][:3]
        name, read_only = f"node-{number}", "ro" in options.split(",")
        volumes.append({"name": name, "hostPath": {"path": on_node}})
        mounts.append({"name": name, "mountPath": inside or on_node, "readOnly": read_only})
    tolerations = [dict(each) for each in settings.tolerations]
    if resource := device_resource(launch):  # GPU nodes are commonly tainted with this key.
        tolerations.append({"key": resource, "operator": "Exists", "effect": "NoSchedule"})
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [{"name": CONTAINER, "image": container.image, "volumeMounts": mounts}],
        "volumes": volumes,
        "tolerations": tolerations,
    }
    if settings.owner:
        pod["securityContext"] = dict(zip(("runAsUser", "runAsGroup"), settings.owner, strict=True))
    return pod


def device_resource(launch: Launch) -> str:
    """Return the name under which pods ask for their devices, or "" on `cpu`."""
    settings, _ = settings_of(launch)
    usual = VENDORS[launch.vendor].kubernetes_resource
    return usual and (settings.gpu_resource or usual)


def _resources(launch: Launch) -> Manifest:
    settings, _ = settings_of(launch)
    target, devices = launch.target, launch.devices_per_node
    limits = {name: str(count) for name, count in settings.rdma.items()}
    if devices and (resource := device_resource(launch)):
        limits[resource] = str(devices)
    limits |= target.resources
    # No limit on processors, which would throttle data loaders on an idle node.
    cpus = (target.cpus_per_node or launch.gpus_per_node) * devices // launch.gpus_per_node
    return {"requests": {"cpu": str(max(cpus, 1))} | limits, "limits": limits}


def access_manifest(launch: Launch) -> Manifest:
    """Return the Job of a small pod that mounts the volume, and ends once it is left idle.

    It runs the job's image as the job's user, so its start also shows that the job's pods can
    start. Runs whose access pods would be alike share one.
    """
    settings, container = settings_of(launch)
    template = {"spec": {"template": {"spec": _common_pod(launch)}}}
    pod = merged(template, settings.patch)["spec"]["template"]["spec"]
    for key in ("affinity", "nodeSelector", "initContainers", "resourceClaims", "schedulingGates"):
        pod.pop(key, None)
    main = next(each for each in pod["containers"] if each["name"] == CONTAINER)
    size = {"cpu": "100m", "memory": "128Mi"}
    main |= {
        "command": [literal(container.python), "-I", "-S", "-c", _ACCESS_MAIN],
        "resources": {"requests": size, "limits": {"cpu": "1", "memory": "512Mi"}},
    }
    # Without this, NVIDIA's images get every GPU of their node when they ask for none.
    main["env"] = [*main.get("env", []), {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    main["volumeMounts"] += [
        {"name": "volume", "mountPath": ACCESS_ROOT},
        {"name": "access", "mountPath": _IN_USE.rpartition("/")[0]},
    ]
    pod["containers"] = [main]
    pod["volumes"].append({"name": "access", "emptyDir": {}})
    digest = hashlib.sha256(json.dumps(pod, sort_keys=True).encode()).hexdigest()[:16]
    labels = _labels("access") | {ACCESS_LABEL: digest}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": "meshwright-access-", "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": _ACCESS_LIFE_S,
            "ttlSecondsAfterFinished": 30,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def secret_manifest(name: str, job_uid: str, files: Mapping[str, bytes]) -> Manifest:
    """Return a Job's Secret. The Job owns it, so Kubernetes deletes the two together."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": _labels("job"), "ownerReferences": [owner]},
        "immutable": True,
        "data": {file: base64.b64encode(data).decode() for file, data in files.items()},
    }


def literal(text: str) -> str:
    """Escape a word of a container's command, in which the kubelet would expand `$(NAME)`."""
    return text.replace("$", "$$")


def merged(base: Any, patch: Any) -> Any:
    """Apply a patch: maps merge, null removes a key, and lists of named items merge by name.

    Mounts are named by their path. Any other list replaces the one that it patches.
    """
    if isinstance(patch, Mapping):
        result = dict(base) if isinstance(base, Mapping) else {}
        for key, value in patch.items():
            if value is None:
                result.pop(key, None)
            else:
                result[key] = merged(result.get(key), value)
        return result
    if not isinstance(patch, list):
        return patch
    known = base if isinstance(base, list) else []
    for key in ("mountPath", "name"):
        if patch and all(isinstance(x, Mapping) and key in x for x in (*known, *patch)):
            items = {str(item[key]): item for item in known}
            for item in patch:
                items[str(item[key])] = merged(items.get(str(item[key])), item)
            return list(items.values())
    return [merged(None, item) for item in patch]


def _check_patched(patched: Manifest, original: Manifest) -> None:
    """Refuse a patch that removes what we find the Job by, and text that no manifest can hold."""
    pod = ("spec", "template", "spec")
    fixed = [
        *(("metadata", key) for key in ("name", "namespace")),
        *((*at, "labels", JOB_LABEL) for at in (("metadata",), ("spec", "template", "metadata"))),
        *(("spec", key) for key in ("completionMode", "completions", "parallelism")),
        (*pod, "containers", 0, "name"),
        (*pod, "containers", 0, "command"),
        (*pod, "containers", 0, "volumeMounts", 0, "mountPath"),
        (*pod, "volumes", 0, "name"),
    ]
    for keys in fixed:
        if _at(patched, keys) != _at(original, keys):
            where = ".".join(map(str, keys))
            raise InputError(
                f"cluster.kubernetes.patch may not change {where}",
                remedy=f"It is merged into the Job that --dry-run shows, whose container is "
                f"named {CONTAINER}.",
            )
    text = json.dumps(patched, ensure_ascii=False)
    if "\\u0000" in text.replace("\\\\", ""):
        raise InputError(
            "a manifest cannot hold a secret, or a value that is known only when ranks start",
            remedy="List a secret under `secrets`, and set variables under `env`.",
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("a path is not UTF-8, so no manifest can name it") from None


def _at(value: Any, keys: Sequence[str | int]) -> Any:
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def _labels(component: str) -> dict[str, str]:
    key, _, value = OURS.partition("=")
    return {key: value, "app.kubernetes.io/component": component}


def _from_field(name: str, field: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}

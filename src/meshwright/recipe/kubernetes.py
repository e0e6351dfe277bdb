"""The `cluster.kubernetes` section: what only the `kubernetes` backend needs."""

import json
import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from meshwright.base.launch import Kubernetes
from meshwright.recipe.fields import Count, Duration, Free, RecipeSection, Size, Word


def _object_name(text: str) -> str:
    if text and not (len(text) <= 253 and re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", text)):
        raise ValueError("a Kubernetes name holds lower-case letters, digits, - and .")
    return text


def _mount_point(text: str) -> str:
    path = PurePosixPath(text)
    if not path.is_absolute() or len(path.parts) < 2 or ".." in path.parts:
        raise ValueError("expected the absolute path of a folder, such as /volume")
    return str(path)


def _plain(value: Any) -> Any:
    """Return data as a stored launch gives it back."""
    return json.loads(json.dumps(value))


ObjectName = Annotated[Word, AfterValidator(_object_name)]
ManifestPart = Annotated[dict[str, Free], AfterValidator(_plain)]


class KubernetesSection(RecipeSection):
    context: Word = ""
    """The kubectl context. By default the one that is current when the job is submitted."""
    mount: Annotated[Word, AfterValidator(_mount_point)] = "/volume"
    """Where pods see the whole volume, for data and models that are already on it."""
    mounted_here: bool = False
    """This machine sees the volume at `mount` too, and runs are made there instead of copied."""
    gpu_resource: Word = ""
    """The devices' resource name, such as `nvidia.com/mig-3g.40gb`. By default the vendor's."""
    rdma: dict[Word, Count] = Field(default_factory=dict)
    """Each pod's RDMA resources, such as `{rdma/hca: 1}`. The pod may then lock memory too."""
    shared_memory: Size | None = None
    """The size of /dev/shm. By default only the pod's memory limits it."""
    node_selector: dict[Word, Word] = Field(default_factory=dict)
    """Labels that a pod's node must have."""
    tolerations: tuple[ManifestPart, ...] = ()
    """Tolerations, as in a pod's spec. The taint named after the devices is always tolerated."""
    start_timeout: Duration = 900
    """How long pods that have started wait for the others, before the job fails."""
    patch: ManifestPart = Field(default_factory=dict)
    """Anything else, merged into the Job's manifest. Lists of named items merge by name."""

    def settings(self, namespace: str, volume: str) -> Kubernetes:
        keys = dict(self)
        return Kubernetes(
            volume,
            namespace,
            shared_memory_bytes=keys.pop("shared_memory"),
            start_timeout_s=keys.pop("start_timeout"),
            # This machine and the pods then write to the same folders.
            owner=(os.getuid(), os.getgid()) if self.mounted_here else None,
            **keys,
        )

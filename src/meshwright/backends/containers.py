"""The command of a node's agent, inside the site's container if it has one."""

import os
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

import meshwright
from meshwright.agent import agent_command
from meshwright.agent.environment import LEASE, SLOTS
from meshwright.base.launch import Container, Launch
from meshwright.base.rundir import Attempt
from meshwright.base.secrets import secrets_in
from meshwright.base.vendors import VENDORS

_RDMA_DEVICES = "/dev/infiniband"


def agent_on_node(
    launch: Launch, attempt: Attempt, private: Path | None, index_sources: Sequence[str]
) -> list[str]:
    """Return what the launcher runs on each node. For Pyxis it begins with options of srun."""
    container = launch.target.container
    arguments = ("node", str(attempt.path), str(private or ""), *index_sources)
    if container is None:
        return agent_command(sys.executable, *arguments)
    ours = [attempt.run.path, launch.cwd, Path(meshwright.__file__).parent, private]
    driver = _to_pass_in(VENDORS[launch.vendor].driver_paths, container, attempt)
    mounts = [*(f"{p}:{p}" for p in ours if p), *(f"{p}:{p}:ro" for p in driver)]
    mounts = list(dict.fromkeys([*mounts, *container.mounts]))
    if container.runtime == "pyxis":
        wrapper = [
            f"--container-image={container.image}",
            f"--container-mounts={','.join(mounts)}",
            *container.options,
        ]
    elif container.runtime == "apptainer":
        flags = _device_flags(launch, "apptainer")
        binds = [f"--bind={mount}" for mount in mounts]
        wrapper = ["apptainer", "exec", *flags, *binds, *container.options, container.image]
    else:
        names = [*(s for s in index_sources if not s.isdecimal()), *VENDORS[launch.vendor].masks]
        if launch.vendor != "cpu":
            names += [LEASE, SLOTS]
        if not private:
            names += sorted(secrets_in(os.environ, launch.secrets))
        wrapper = _docker(container, launch, attempt, mounts, names)
    return [*wrapper, *agent_command(container.python, *arguments)]


def _to_pass_in(paths: Sequence[str], container: Container, attempt: Attempt) -> list[str]:
    """Return those of a host's paths that the recipe does not pass in itself.

    A runtime refuses a path that is missing, so a job leaves out what its first node lacks. A dry
    run has no node to look at, and shows them all.
    """
    stated = " ".join([*container.mounts, *container.options])
    is_dry_run = not attempt.run.path.exists()
    return [path for path in paths if path not in stated and (is_dry_run or Path(path).exists())]


def _rdma_flags(container: Container, attempt: Attempt) -> list[str]:
    """Without these NCCL falls back to TCP. Apptainer and Pyxis keep the host's devices anyway."""
    if not _to_pass_in([_RDMA_DEVICES], container, attempt):
        return []
    # RDMA pins its buffers. Rootless Podman fails if it is asked to pass the user's own limit.
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] if _is_rootless(container) else -1
    own_limit = any("memlock" in option for option in container.options)
    return [f"--device={_RDMA_DEVICES}", *([] if own_limit else [f"--ulimit=memlock={limit}"])]


def _is_rootless(container: Container) -> bool:
    return container.runtime == "podman" and os.getuid() != 0


def _device_flags(launch: Launch, runtime: str) -> list[str]:
    return [
        flag.format(index=index)
        for flag in VENDORS[launch.vendor].container_flags.get(runtime, ())
        for index in range(launch.gpus_per_node if "{index}" in flag else 1)
    ]


def _docker(
    container: Container, launch: Launch, attempt: Attempt, mounts: list[str], names: list[str]
) -> list[str]:
    """Return Docker's or Podman's command. `--env NAME` keeps the value out of its arguments."""
    # The run directory and the private folder are the user's, so the agent must be that user.
    user = "--userns=keep-id" if _is_rootless(container) else f"--user={os.getuid()}:{os.getgid()}"
    return [
        *(container.runtime, "run", "--rm", "--network=host", "--ipc=host", "--entrypoint="),
        user,
        *_device_flags(launch, container.runtime),
        *_rdma_flags(container, attempt),
        *(f"--volume={mount}" for mount in mounts),
        *(f"--env={name}" for name in names),
        *container.options,
        container.image,
    ]

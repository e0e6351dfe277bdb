"""What a job does on its nodes before its roles start: checks, and assets built there."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from meshwright.assets.staged import Staged, placeholder, with_search_path
from meshwright.base.launch import Launch, LaunchRole
from meshwright.base.rundir import RunDir
from meshwright.compile.preflight import DMABUF, DMABUF_PROBLEM, DMABUF_REMEDY
from meshwright.recipe.findings import Findings
from meshwright.recipe.load import Resolved

_KERNEL_FILES = 'ls /boot/*"$(uname -r)"* >/dev/null 2>&1 || { echo "$0" >&2; exit 1; }'


def with_stages(
    launch: Launch,
    resolved: Resolved,
    run: RunDir,
    assets: Mapping[str, Staged],
    files: dict[Path, str],
    findings: Findings,
) -> Launch:
    """Add a role for each node check and pending asset, and make the other roles wait for them."""
    stages = list(_node_checks(launch, resolved))
    for name, asset in assets.items():
        if asset.pending:
            order = run.files / f"stage-{name}.json"
            files[order] = json.dumps({"format": "build/1", **asset.pending}, indent=1)
            argv, gpus = added_role_command(launch, "build", order), asset.pending["gpus"]
            after = tuple(stage.name for stage in stages)
            stages.append(LaunchRole(f"stage-{name}", argv, gpus=gpus, per="job", after=after))
    for name, section in resolved.recipe.assets.items():
        if (gpus := max(x.gpus for x in (section, *section.fallback))) > launch.gpus_per_node:
            message = f"{name} needs {gpus} devices, and a node has {launch.gpus_per_node}"
            findings.add(resolved.origin("assets", name, "gpus").error(message))
    names = tuple(stage.name for stage in stages)
    for name in set(names) & set(resolved.recipe.roles):
        message = f"{name} is also the name of a check's or an asset's own role"
        findings.add(resolved.origin("roles", name).error(message, "Rename one."))
    if not stages:
        return launch
    waiting = [replace(role, after=(*names, *role.after)) for role in launch.roles]
    return replace(launch, roles=(*waiting, *stages))


def with_asset_paths(launch: Launch, resolved: Resolved, assets: Mapping[str, Staged]) -> Launch:
    """Return the launch with its assets on the search paths, and mounted in its container."""
    folders, programs = [], []
    for name, section in resolved.recipe.assets.items():
        staged = assets.get(name)
        path = str(staged.path) if staged else placeholder(resolved, name)
        if section.importable:
            folders.append(path)
            programs += [f"{path}/bin"] if section.pip else []
    if (container := launch.target.container) and not launch.target.kubernetes:
        # An asset that the job builds is published from beside its place in the cache.
        paths = [a.pending["cache"] if a.pending else a.path for a in assets.values()]
        mounts = (*container.mounts, *dict.fromkeys(f"{path}:{path}" for path in paths))
        target = replace(launch.target, container=replace(container, mounts=mounts))
        launch = replace(launch, target=target)
    return with_search_path(with_search_path(launch, "PYTHONPATH", folders), "PATH", programs)


def _node_checks(launch: Launch, resolved: Resolved) -> Iterator[LaunchRole]:
    for name, check in resolved.recipe.checks.items():
        if check.where == "nodes":
            limit = ("timeout", "--verbose", "--kill-after=5", f"{check.timeout:.3f}")
            argv = (*limit, *map(resolved.secrets.defer, check.run))
            yield LaunchRole(f"check-{name}", argv, gpus=0, per="node", checks_nodes=True)
    if launch.target.backend != "local" or launch.target.container:
        inherited = resolved.source.inherited
        if any({**inherited, **launch.env, **r.env}.get(DMABUF) == "1" for r in launch.roles):
            argv = ("sh", "-c", _KERNEL_FILES, f"{DMABUF_PROBLEM}. {DMABUF_REMEDY}")
            yield LaunchRole("check-dmabuf", argv, gpus=0, per="node")


def added_role_command(
    launch: Launch, program: Literal["build", "track"], path: Path
) -> tuple[str, ...]:
    """Return the command line of one of the programs in `meshwright.added_roles`."""
    python = launch.target.container.python if launch.target.container else sys.executable
    # Without -P, the packages beside the file would hide others of the same name.
    return python, "-P", str(Path(__file__).parents[1] / "added_roles.py"), program, str(path)

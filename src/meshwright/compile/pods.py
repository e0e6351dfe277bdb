"""Adapting a launch to Kubernetes' pods, which have neither this machine's files nor its Python."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from meshwright.assets.code_files import code_root
from meshwright.assets.provenance import wants_snapshot
from meshwright.assets.staged import Staged
from meshwright.base.launch import Kubernetes, Launch, LaunchRole
from meshwright.recipe.findings import Findings
from meshwright.recipe.load import Resolved


def for_pods(
    launch: Launch,
    settings: Kubernetes,
    resolved: Resolved,
    assets: Mapping[str, Staged],
    findings: Findings,
) -> Launch:
    """Return the launch with the image's Python, and the paths that pods have to be given."""

    def is_shared(path: Path) -> bool:
        return settings.mounted_here and path.is_relative_to(settings.mount)

    def in_image(role: LaunchRole) -> LaunchRole:
        section, container = resolved.recipe.roles.get(role.name), launch.target.container
        if container and role.argv[0] == sys.executable and not (section and section.run):
            return replace(role, argv=(container.python, *role.argv[1:]))
        return role

    checkout = ""
    if wants_snapshot(resolved):
        with findings.at():
            checkout = str(code_root(resolved))
    elif not is_shared(resolved.folder):
        message = "pods cannot see the recipe's folder, so they need a frozen copy of it"
        findings.add(resolved.origin("code", "snapshot").error(message, "Remove this key."))
    for name, asset in assets.items():
        if asset.pending and not is_shared(Path(asset.pending["cache"])):
            message = f"{name} is built by the job, whose pods cannot reach this machine's cache"
            remedy = "Build it in a role of its own, into a folder on the volume."
            findings.add(resolved.origin("assets", name).error(message, remedy))
    paths = tuple(dict.fromkeys(str(asset.path) for asset in assets.values()))
    target = replace(launch.target, kubernetes=replace(settings, checkout=checkout, assets=paths))
    return replace(launch, roles=tuple(map(in_image, launch.roles)), target=target)

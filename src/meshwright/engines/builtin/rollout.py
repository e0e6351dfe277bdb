"""`rollout: vllm` in the rl and evolve engines: what it means for the plan, and its preflight."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from meshwright.engines.interface import Role, SettingError
from meshwright.recipe.fields import Many, RecipeSection

if TYPE_CHECKING:
    from meshwright.spec.flow import Flow
    from meshwright.spec.job import Job
    from meshwright.spec.space import Space

CHECKED_VLLM = "0.32"
VLLM_OPTIONS = ("cuda_graphs", "prefix_caching", "max_num_batched_tokens")
"""The options of a call that vLLM applies, and our own loop does not."""
_ASK_VERSION = "import importlib.metadata as m; print(m.version('vllm'))"
_ASK_S = 60
_INSTALL = (
    "Install vLLM in an environment of its own, and name that Python in settings.vllm_python. "
    "Without `rollout`, the built-in loop generates."
)


class RolloutSettings(RecipeSection):
    """What generates, and what ends a response. docs/rl.md explains these settings."""

    rollout: Literal["vllm", "generate"] | None = None
    vllm_python: str = ""
    stop: Many[Annotated[str, Field(min_length=1)]] = ()


def with_rollout(job: Job, settings: RolloutSettings) -> Job:
    """Return the job with the `rollout` of the settings, which may also stand under `plan`."""
    if settings.rollout and job.rollout not in (None, settings.rollout):
        raise SettingError(
            ("settings", "rollout"),
            f"rollout is {settings.rollout}, but plan.rollout is {job.rollout}",
            remedy="Keep one.",
        )
    return replace(job, rollout=settings.rollout or job.rollout)


def uses_vllm(flow: Flow) -> bool:
    return any(call.kind == "generate" and call.rollout == "vllm" for call in flow.calls)


def with_vllm(space: Space) -> Space:
    """Return the space in which vLLM generates, with its costs and its limits."""
    from meshwright.engines.shared import rules
    from meshwright.engines.shared.rl import VLLM_PASS_HOLDS_SEQUENCES
    from meshwright.spec.rules import Rule

    within_a_node = Rule(
        lambda _, cluster, x: (
            (cluster.gpus_per_node % x.tp == 0) | (x.gpus <= cluster.gpus_per_node)
        ),
        lambda _, cluster, x: (
            f"with tp {x.tp}, a vLLM replica would not lie within a node of {cluster.gpus_per_node}"
        ),
    )
    limits = rules.for_kind("generate", within_a_node, VLLM_PASS_HOLDS_SEQUENCES)
    return replace(space, framework=f"{space.framework}+vllm", rules=(*space.rules, *limits))


def check_vllm(role: Role, flow: Flow, settings: RolloutSettings) -> list[str]:
    """Refuse a vLLM that is not installed, and return notes on the one that is."""
    key = ("settings", "vllm_python" if settings.vllm_python else "rollout")
    if not uses_vllm(flow):
        if settings.vllm_python:
            raise SettingError(key, "vllm_python has no effect without `rollout: vllm`")
        return []
    if role.run or not role.workdir.is_dir():
        return []
    version = _installed_version(settings.vllm_python, role.workdir)
    if not version:
        python = settings.vllm_python or sys.executable
        problem = f"rollout is vllm, but {python} is no Python that has vLLM"
        if role.own_environment:
            return [f"{problem} here, so the job's own environment must bring it"]
        raise SettingError(key, problem, remedy=_INSTALL)
    if not version.startswith(f"{CHECKED_VLLM}."):
        return [f"this is vLLM {version}, and the rollout was checked with {CHECKED_VLLM} only"]
    return []


def _installed_version(vllm_python: str, workdir: Path) -> str:
    """Return the version of the vLLM that the ranks would start, without importing it."""
    # A rank passes its PYTHONPATH on only to its own Python.
    python = [os.path.expanduser(vllm_python), "-E"] if vllm_python else [sys.executable]  # noqa: PTH111
    try:
        done = subprocess.run(
            [*python, "-P", "-c", _ASK_VERSION],
            cwd=workdir,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ASK_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()

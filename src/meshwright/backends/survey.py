"""Drafting a site file from what `sinfo` or `qstat` says."""

import json
import re
import shutil
from collections import Counter
from contextlib import suppress
from typing import Any

from meshwright.backends import batch
from meshwright.backends.interface import Outage
from meshwright.backends.pbs import qstat_json
from meshwright.base.errors import InputError, MeshwrightError
from meshwright.spec.devices import find_device

_GRES = re.compile(r"\b(gpu|npu)(?::([^:,(]+))?:(\d+)(?=[,(]|$)")
_HEAD = "# Drafted from {}. Check it, and add any account, modules and limits that it cannot see."


def draft_site() -> str:
    """Return the text of a site file for the scheduler that this machine submits to."""
    remedy = "Run this on a login node of Slurm or PBS."
    try:
        if shutil.which("sinfo"):
            return _render("sinfo", *_slurm())
        if shutil.which("qstat"):
            return _render("qstat", *_pbs())
    except Outage as error:
        raise MeshwrightError(f"no scheduler answers: {error.message}", remedy=remedy) from None
    raise MeshwrightError("found neither sinfo nor qstat", remedy=remedy)


def _slurm() -> tuple[dict[str, Any], list[dict[str, Any]]]:
    text = batch.ask(["sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%s|%D|%c|%G"]).stdout
    rows = [row for line in text.splitlines() if len(row := line.strip().split("|")) == 7]
    kinds: Counter[tuple[str, ...]] = Counter()
    queues: dict[str, dict[str, Any]] = {}
    rows = [row for row in rows if row[1] == "up"]
    with_devices = [row for row in rows if _GRES.search(row[6])]
    for name, _, limit, sizes, nodes, cpus, gres in sorted(
        with_devices or rows, key=lambda row: not row[0].endswith("*")
    ):
        found = _GRES.search(gres)
        kinds[(*(found.groups("") if found else ("", "", "")), cpus.rstrip("+"))] += int(nodes)
        fewest, _, most = sizes.partition("-")
        queue = queues.setdefault(name, {"name": name.rstrip("*"), "max_nodes": 0})
        queue["max_nodes"] += int(nodes)
        if (most or fewest).isdecimal():
            queue["max_nodes"] = min(queue["max_nodes"], int(most or fewest))
        if fewest.isdecimal() and int(fewest) > 1:
            queue["min_nodes"] = int(fewest)
        if time := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit):
            days, hours, minutes, seconds = map(int, time.groups("0"))
            queue["max_walltime"] = f"{days * 24 + hours:02}:{minutes:02}:{seconds:02}"
    if not kinds:
        raise MeshwrightError("sinfo shows no partition that is up")
    [((resource, model, count, cpus), _)] = kinds.most_common(1)
    cluster: dict[str, Any] = {"backend": "slurm", "device": _device(model) if count else "cpu"}
    if count:
        cluster |= {"gpus_per_node": int(count), "gres": ":".join(filter(None, (resource, model)))}
        cluster["cpus_per_node"] = int(cpus)
    return cluster, list(queues.values())


def _device(model: str) -> str | None:
    """Return our name for a site's, such as `nvidia_h100_80gb_hbm3` or `A100-SXM4-80GB`."""
    words = re.split(r"[-_ ]", model.lower())
    sizes = [word for word in words if word.endswith("gb")]
    for name in [model, *(f"{word}-{size}" for word in words for size in sizes), *words]:
        with suppress(InputError):
            return find_device(name).name
    return None


def _pbs() -> tuple[dict[str, Any], list[dict[str, Any]]]:
    found = qstat_json(batch.ask(["qstat", "-Q", "-f", "-F", "json"]).stdout, "Queue")
    usable = {n: q for n, q in found.items() if str(q.get("enabled", True)).lower() == "true"}
    queues = []
    for name, queue in usable.items():
        if str(queue.get("from_route_only")).lower() == "true" or re.fullmatch(r"[RSM]\d+", name):
            continue
        targets = [usable[n] for n in queue.get("route_destinations", "").split(",") if n in usable]
        queues += [{"name": name} | _pbs_limits(t) | _pbs_jobs(queue) for t in targets or [queue]]
    return {"backend": "pbs", "device": None}, queues


def _pbs_limits(queue: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{bound}_{ours}": queue[f"resources_{bound}"][theirs]
        for ours, theirs in (("nodes", "nodect"), ("walltime", "walltime"))
        for bound in ("min", "max")
        if str(queue.get(f"resources_{bound}", {}).get(theirs, 0)).strip("0:")
    }


def _pbs_jobs(queue: dict[str, Any]) -> dict[str, int]:
    limit = re.search(r"u:PBS_GENERIC=(\d+)", str(queue.get("max_queued", "")))
    return {"max_jobs": int(limit[1])} if limit and int(limit[1]) else {}


def _render(source: str, cluster: dict[str, Any], queues: list[dict[str, Any]]) -> str:
    def text(value: Any) -> str:
        plain = re.fullmatch(r"(?!null$)[A-Za-z0-9][\w.-]*", str(value))
        return str(value) if plain else json.dumps(value).replace("${", "$${")

    lines = [_HEAD.format(source), "cluster:"]
    for key, value in cluster.items():
        missing = f"  # {key}: h100  # {source} does not say which; without it no GPU is asked for"
        lines.append(missing if value is None else f"  {key}: {text(value)}")
    lines += ["  walltime: 1h", "  queues:" if queues else "  queues: []"]
    for queue in queues:
        lines.append(f"    - {{{', '.join(f'{k}: {text(v)}' for k, v in queue.items())}}}")
    return "\n".join([*lines, ""])

"""Estimates of a job's time and memory, broken down into their parts, for `mw estimate`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd, lcm
from typing import Any

from meshwright.base.errors import InputError, unknown
from meshwright.base.units import GIB
from meshwright.cost.constants import likely_error
from meshwright.cost.estimate import estimate, ranked_parts
from meshwright.cost.host_memory import HostUse, on_fullest_node, usable_host_bytes
from meshwright.cost.layouts import Layouts, broken
from meshwright.cost.margin import memory_limit
from meshwright.cost.rl.engines import rl_traits
from meshwright.cost.utilisation import flops_per_token, share_of_peak
from meshwright.plan.completion import complete_layout
from meshwright.plan.infeasible import NothingFits
from meshwright.plan.rl.arrangements import arranged
from meshwright.runs.planning import Request
from meshwright.runs.rl_estimating import completed_layouts, placed_step
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.layout import Layout
from meshwright.spec.memory_limit import MemoryLimit, MemoryVerdict
from meshwright.spec.placement import Plan
from meshwright.spec.profile import Profile
from meshwright.spec.rules import POSSIBLE, Rule

_ARITHMETIC = ("matmul", "attention", "vision")


@dataclass(frozen=True)
class Breakdown:
    """The predicted time and memory of one call in one layout."""

    call: Call
    cluster: Cluster
    layout: Layout
    time_parts: dict[str, float]
    """Seconds, the largest first."""
    memory_parts: dict[str, int]
    """Bytes on the fullest rank, the largest first. They sum to what is reserved."""
    limit: MemoryLimit
    calibrated: bool
    time_error: float | None
    """The median relative error on runs that the constants were not fitted to."""
    memory_error: float | None
    static_bytes: int = 0
    """What the call keeps on a GPU while other calls run."""
    flow_bytes: int = 0
    """The peak of the fullest GPU, with all the calls that were estimated beside this one."""
    host_parts: dict[str, int] = field(default_factory=dict)
    """Bytes that the fullest rank offloads to host memory, the largest first."""
    step: Plan | None = None
    """For a call that was estimated with all the others of an RL step, that step."""

    @property
    def device_gb(self) -> int:
        """The device's memory in whole GiB, as its maker names it."""
        return round(self.cluster.device.memory_bytes / GIB)

    @property
    def host(self) -> HostUse:
        used_bytes = on_fullest_node(self.cluster, self.layout.gpus, sum(self.host_parts.values()))
        return HostUse(self.cluster, int(used_bytes))

    @property
    def exceeded_limit(self) -> str | None:
        """The memory that the call does not fit in, if any."""
        if not self.host.fits:
            return "host memory"
        return "device memory" if self.reserved_bytes > self.usable_bytes else None

    @property
    def time_s(self) -> float:
        return sum(self.time_parts.values())

    @property
    def reserved_bytes(self) -> int:
        return sum(self.memory_parts.values())

    @property
    def allocated_bytes(self) -> int:
        return self.reserved_bytes - self.memory_parts.get("fragmentation", 0)

    @property
    def usable_bytes(self) -> int:
        return self.limit.usable_bytes

    @property
    def verdict(self) -> MemoryVerdict:
        return self.limit.verdict(self.reserved_bytes) if self.host.fits else "does_not_fit"

    @property
    def flow_verdict(self) -> MemoryVerdict:
        if self.step:
            return self.step.verdict
        if not self.host.fits:
            return "does_not_fit"
        return self.limit.verdict(max(self.flow_bytes, self.reserved_bytes))

    @property
    def fits(self) -> bool:
        """Whether the prediction is within memory. `verdict` allows for its error."""
        return self.exceeded_limit is None

    @property
    def bottleneck(self) -> str:
        return next(iter(self.time_parts))

    @property
    def largest_overhead(self) -> str:
        """The largest part that is not the model's own arithmetic."""
        return next(name for name in self.time_parts if name not in _ARITHMETIC)

    @property
    def tokens_per_gpu_s(self) -> float:
        call = self.call
        tokens = call.response_lengths.mean if call.kind == "generate" else call.mean_tokens
        return call.global_batch * tokens / self.time_s / self.layout.gpus

    @property
    def mfu(self) -> float | None:
        if self.call.kind == "generate":
            return None
        per_token = flops_per_token(self.call, self.call.mean_tokens)
        return share_of_peak(self.tokens_per_gpu_s * per_token, self.cluster.device)

    def as_json(self) -> dict[str, Any]:
        names = (
            *("time_s", "allocated_bytes", "reserved_bytes", "usable_bytes", "fits", "bottleneck"),
            *("tokens_per_gpu_s", "mfu", "calibrated", "time_error", "memory_error"),
            *("verdict", "time_parts", "memory_parts", "host_parts"),
        )
        job = {"call": self.call.name, "model": self.call.model.name, "gpus": self.layout.gpus}
        job |= {"parameters": self.call.model.parameters, "traced": self.call.model.traced or None}
        job |= {"global_batch": self.call.global_batch, "seq_len": self.call.seq_len}
        device = self.cluster.device
        job |= {"device": device.name, "device_bytes": device.memory_bytes}
        job |= {"device_gb": self.device_gb}
        job |= {"network_gbps": self.cluster.node_network_gbps}
        job |= {"limit": self.exceeded_limit, "host_bytes": self.host.used_bytes}
        job |= {"usable_host_bytes": usable_host_bytes(self.cluster)}
        return job | {"layout": vars(self.layout)} | {name: getattr(self, name) for name in names}


def break_down(
    call: Call,
    cluster: Cluster,
    layout: Layout,
    *,
    profile: Profile | None = None,
    framework: str = "",
    switches: Mapping[str, int] | None = None,
    headroom: float | None = None,
    rules: Sequence[Rule] = POSSIBLE,
) -> Breakdown:
    """Return one layout's estimate, or raise `InputError` if the layout breaks one of `rules`."""
    cluster.device.check_dtype(call.dtype)
    if reasons := [
        *broken(rules, call, cluster, layout),
        *_broken_switches(call, layout, switches or {}),
    ]:
        raise InputError(f"{call.name} cannot run as {layout}: {'; '.join(reasons)}")
    one = Layouts.of([layout])
    found = estimate(call, cluster, one, profile=profile, framework=framework, switches=switches)
    return Breakdown(
        call,
        cluster,
        layout,
        ranked_parts(found.time_parts, float),
        ranked_parts(found.memory_parts, int),
        memory_limit(cluster, headroom, profile),
        bool(profile and profile.covers(cluster.device.name)),
        likely_error(call.kind, cluster.device, profile),
        likely_error("memory", cluster.device, profile),
        int(found.static_bytes[0]),
        host_parts=ranked_parts(found.host_parts, int),
    )


def _broken_switches(call: Call, x: Layout, switches: Mapping[str, int]) -> Iterator[str]:
    etp = switches.get("etp") or 1
    if etp > 1 and not call.model.experts:
        yield f"etp {etp} cuts experts, and the model has none"
    if etp > 1 and (x.gpus // x.pp) % (x.ep * etp):
        yield f"ep {x.ep} x etp {etp} does not divide dp x tp x cp = {x.gpus // x.pp}"


def estimate_request(
    request: Request,
    written: Pin | None = None,
    *,
    only: str | None = None,
    framework: str | None = None,
    switches: Mapping[str, int] | None = None,
) -> list[Breakdown]:
    """Return the estimate of each call, or of the one named `only`.

    Without a `written` layout, that is the planner's. With one, degrees left out are 1, dp takes
    the other GPUs, and the remaining settings are the fastest that fit.
    """
    job, space = request.prepared()
    if written and written.micro_batch:
        job = _batch_for(job, written)
    flow = build_flow(job)
    if only is not None and only not in (names := [call.name for call in flow.calls]):
        raise unknown("call", only, names)
    space = space if framework is None else replace(space, framework=framework)
    space, profile = arranged(job, flow, space), request.profile
    is_step = rl_traits(space.framework, flow.calls[0], job.cluster) is not None

    def completed(pin: Pin) -> dict[str, Layout]:
        if is_step and only is None:
            return completed_layouts(job, flow, space, pin, profile, switches)
        calls = (call for call in flow.calls if only in (None, call.name))
        return {c.name: complete_layout(c, job, space, pin, profile, switches) for c in calls}

    plan = None
    if written and written.given:
        layouts = completed(written)
    else:
        try:
            plan = request.plan_in(job, space)
            layouts = {name: placed.layout for name, placed in plan.calls.items()}
        except NothingFits as shortfall:
            # The plainest layout then shows what takes the memory, if the engine can run it.
            try:
                layouts = completed(Pin())
            except InputError:
                raise shortfall from None
    if is_step and only is None:
        plan = plan or placed_step(job, flow, layouts, space, profile)
    options: dict[str, Any] = {"framework": space.framework, "switches": switches}
    options |= {"profile": profile, "headroom": job.headroom}
    found = [
        break_down(call, job.cluster, layouts[call.name], **options)
        for call in ((plan and plan.flow) or flow).calls
        if only in (None, call.name)
    ]
    return with_totals(found, plan) if len(found) > 1 else found


def with_totals(found: list[Breakdown], plan: Plan | None) -> list[Breakdown]:
    """Add what the calls come to together. Without a plan, they all start at the first GPU."""
    active_bytes = max(each.reserved_bytes - each.static_bytes for each in found)
    stacked_bytes = sum(each.static_bytes for each in found) + active_bytes
    flow_bytes = plan.fullest_bytes if plan else stacked_bytes
    step = plan if plan and plan.phases else None
    return [replace(each, flow_bytes=flow_bytes, step=step) for each in found]


def _batch_for(job: Job, written: Pin) -> Job:
    """Return the job with a batch that the written micro-batch divides, unless it states one."""
    if job.batch.global_batch or job.batch.per_gpu:
        return job
    dp = written.dp or max(1, job.cluster.gpus // written.replica_gpus)
    step = dp * (written.micro_batch or 1) * job.batch.minibatches
    flow = build_flow(job)
    prompts = step // gcd(step, flow.samples_per_prompt)
    batch = replace(job.batch, global_batch=-(-flow.prompts // prompts) * prompts)
    return replace(job, batch=batch)


def gpus_for(written: Pin, node: int) -> int:
    """Return how many GPUs a written layout gets by default: one node, or the fewest it needs."""
    if written.dp:
        return written.dp * written.replica_gpus
    fewest = fewest_gpus_for(written)
    return node if node % fewest == 0 else fewest


def fewest_gpus_for(pin: Pin) -> int:
    """Return the fewest GPUs that a pin's degrees divide, whatever its dp."""
    return (pin.pp or 1) * lcm((pin.tp or 1) * (pin.cp or 1), pin.ep or 1)

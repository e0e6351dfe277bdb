"""A plan: the calls' GPUs and layouts, their order and the predicted cost. See `plan_file`."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.layout import Layout
from meshwright.spec.memory_limit import MemoryLimit, MemoryVerdict


@dataclass(frozen=True)
class Placement:
    """One call's GPUs and layout, and what it is predicted to cost there."""

    first_gpu: int
    layout: Layout
    time_us: int = 0
    static_bytes: int = 0
    """Held on each of its GPUs all the time."""
    active_bytes: int = 0
    """Held in addition while the call runs."""

    @property
    def peak_bytes(self) -> int:
        return self.static_bytes + self.active_bytes

    @property
    def span(self) -> range:
        return range(self.first_gpu, self.first_gpu + self.layout.gpus)


@dataclass(frozen=True)
class Event:
    """An interval on the timeline: a call running, or weights being resharded to it."""

    call: str
    iteration: int
    start_us: int
    end_us: int
    moved_from: str | None = None
    """For a move, the training call whose GPUs it also holds."""


@dataclass(frozen=True)
class RunnerUp:
    """Another layout for a flow of one call, and why it lost."""

    placement: Placement
    fits: bool
    reason: str


@dataclass(frozen=True)
class TimeRange:
    """The range around an estimated time that holds four in five runs of its kind."""

    spread: float
    """The range runs from the estimate divided by this to the estimate multiplied by it."""
    unmeasured: tuple[str, ...] = ()
    """What widens it, since no fitted run has it: the chip, the framework, options or layers."""

    def around(self, seconds: float) -> tuple[float, float]:
        return seconds / self.spread, seconds * self.spread


@dataclass(frozen=True)
class NumericsOption:
    """An option that is off because it changes the numerics, with what it would gain."""

    option: str
    value: str | bool
    iteration_s: float
    """With it, in the best of the layouts near the plan's. Planning with it may find a better."""
    peak_bytes: int
    """With it, in the plan's own layout if that can take it, and else in that best one."""


@dataclass(frozen=True)
class Plan:
    """The GPUs and layout of each call of a job, with the predicted time and memory.

    `iteration_s` is the time of a step, and `verdict` is `fits`, `tight` or `does_not_fit`. A call
    is one model's generation, inference or training; plain training has a single one.
    """

    calls: dict[str, Placement]
    order: tuple[str, ...]
    makespan_us: int = 0
    """The time of `iterations` iterations."""
    lower_bound_us: int = 0
    iterations: int = 1
    flow: Flow | None = None
    """None, as is `cluster`, for a plan made from a cost table."""
    cluster: Cluster | None = None
    engine: str = ""
    calibrated: bool = False
    gpus: int = 0
    gpus_per_node: int = 0
    memory_bytes: int = 0
    """What the calls on one GPU may use together."""
    all_gpus_us: int | None = None
    """The best makespan with every call on all GPUs, never below this plan's; None if none fits."""
    timeline: tuple[Event, ...] = ()
    runners_up: tuple[RunnerUp, ...] = ()
    memory_margin_bytes: int = 0
    memory_error_bytes: int = 0
    """With the margin, the band around `memory_bytes` in which a peak is tight."""
    verdict: MemoryVerdict = "fits"
    """For the fullest GPU, as `judged_by` sets it."""
    traded_us: int = 0
    """How much of `makespan_us` was given up, against the fastest plan found, to save memory."""
    host_bytes: int = 0
    """What the calls offload to the host memory of the fullest node."""
    time_range: TimeRange | None = None
    time_parts: dict[str, float] = field(default_factory=dict)
    """For a flow of one call, the seconds that each part of it takes, the largest first."""
    memory_parts: dict[str, int] = field(default_factory=dict)
    """For a flow of one call, the bytes of each part on the fullest GPU, the largest first."""
    phases: dict[str, float] = field(default_factory=dict)
    """For an RL job, the seconds of each phase of a step. Some overlap, if it is asynchronous."""
    numerics_options: tuple[NumericsOption, ...] = ()
    """What `runs.tuning.numerics_options` found, in a plan that `mw plan` made."""

    @property
    def optimal(self) -> bool:
        """Whether the search is proved to have found the fastest plan, before any trade."""
        return self.lower_bound_us >= self.makespan_us - self.traded_us

    @property
    def memory_limit(self) -> MemoryLimit:
        return MemoryLimit(self.memory_bytes, self.memory_margin_bytes, self.memory_error_bytes)

    def judged_by(self, limit: MemoryLimit) -> "Plan":
        """Return the same plan with its verdict taken against `limit`."""
        return replace(
            self,
            memory_bytes=limit.usable_bytes,
            memory_margin_bytes=limit.margin_bytes,
            memory_error_bytes=limit.error_bytes,
            verdict=limit.verdict(self.fullest_bytes),
        )

    @property
    def iteration_s(self) -> float:
        return self.makespan_us / self.iterations / 1e6

    @property
    def is_one_step(self) -> bool:
        """Whether it plans a job of one call, whose iteration users know as a step."""
        return self.flow is not None and len(self.calls) == 1

    @property
    def used_gpus(self) -> int:
        """The GPUs on which some call runs. A plan may leave others idle."""
        spans = [call.span for call in self.calls.values()]
        return sum(len(s) for s in self.stretches() if any(s.start in span for span in spans))

    @property
    def gap(self) -> float:
        """The most that a better plan could save, as a share of this one's time."""
        return 1 - self.lower_bound_us / self.makespan_us if self.makespan_us else 0.0

    def peak_bytes(self, gpu: int) -> int:
        here = [call for call in self.calls.values() if gpu in call.span]
        active = max((call.active_bytes for call in here), default=0)
        return sum(call.static_bytes for call in here) + active

    @property
    def fullest_bytes(self) -> int:
        return max(self.peak_bytes(call.first_gpu) for call in self.calls.values())

    def stretches(self) -> list[range]:
        """Partition the GPUs into ranges whose members all host the same calls."""
        edges = {edge for call in self.calls.values() for edge in (call.span.start, call.span.stop)}
        return [range(a, b) for a, b in pairwise(sorted(edges | {0, self.gpus}))]

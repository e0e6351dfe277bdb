"""A plan: where each call runs, in what order, and how good that is. Stored as `plan.json`."""

from dataclasses import dataclass

from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Flow
from meshwright.spec.layout import Layout


@dataclass(frozen=True)
class Placement:
    """One call's GPUs and layout, and what it is predicted to cost there."""

    first_gpu: int
    layout: Layout
    time_us: int = 0
    static_bytes: int = 0
    """Held on each of its GPUs all the time."""
    active_bytes: int = 0
    """Held besides, while the call runs."""

    @property
    def span(self) -> range:
        return range(self.first_gpu, self.first_gpu + self.layout.gpus)


@dataclass(frozen=True)
class Plan:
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

    @property
    def optimal(self) -> bool:
        return self.lower_bound_us >= self.makespan_us

    @property
    def iteration_s(self) -> float:
        return self.makespan_us / self.iterations / 1e6

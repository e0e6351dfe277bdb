"""What one step computes and on what hardware: all that MFU needs besides a step time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from meshwright.cost.flops import forward_flops, train_flops
from meshwright.spec.cluster import Device
from meshwright.spec.flow import Flow
from meshwright.spec.model import Model

if TYPE_CHECKING:
    from meshwright.spec.placement import Plan


@dataclass(frozen=True)
class Work:
    """Whatever is known of a job from outside its log."""

    model: Model | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    gpus: int | None = None
    device: Device | None = None
    flow: Flow | None = None
    """A flow of several calls, whose step is one iteration of all of them."""

    @classmethod
    def of(cls, plan: "Plan") -> "Work":
        if not (plan.flow and plan.cluster):
            return cls()
        call = next((c for c in plan.flow.calls if c.kind == "train"), plan.flow.calls[0])
        cluster = plan.cluster
        return cls(
            call.model, call.seq_len, call.global_batch, cluster.gpus, cluster.device, plan.flow
        )

    def over(self, other: "Work") -> "Work":
        """Return this, with what it leaves open taken from `other`."""
        return replace(other, **{k: value for k, value in vars(self).items() if value is not None})

    def known(self) -> Mapping[str, float]:
        values = {"seq_len": self.seq_len, "global_batch": self.global_batch, "gpus": self.gpus}
        return {name: value for name, value in values.items() if value}

    def flops_per_s(self, step_s: float | None, tokens_per_s: float | None) -> float | None:
        """Return the whole job's model FLOPs per second, by the planner's count."""
        if self.flow and len(self.flow.calls) > 1:
            count = {"train": train_flops, "inference": forward_flops, "generate": forward_flops}
            calls = self.flow.calls
            flops = sum(count[c.kind](c.model, c.seq_len) * c.global_batch for c in calls)
            return flops / step_s if step_s else None
        if self.model and self.seq_len and tokens_per_s:
            return train_flops(self.model, self.seq_len) / self.seq_len * tokens_per_s
        return None

    def mfu(self, flops_per_s: float | None) -> float | None:
        """Return the share of the devices' dense bf16 peak. A CPU has no such peak."""
        if not (flops_per_s and self.gpus and self.device) or self.device.vendor == "cpu":
            return None
        return flops_per_s / self.gpus / (self.device.bf16_tflops * 1e12)

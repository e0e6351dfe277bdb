"""The model, batch and devices of a job, from which a step time gives FLOP/s and MFU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from meshwright.cost.utilisation import flops_per_token, share_of_peak
from meshwright.spec.cluster import Device
from meshwright.spec.flow import Call, Flow
from meshwright.spec.model import Model

if TYPE_CHECKING:
    from meshwright.spec.placement import Plan


@dataclass(frozen=True)
class Work:
    """What is known of a job apart from its log. None means unknown."""

    model: Model | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    gpus: int | None = None
    device: Device | None = None
    flow: Flow | None = None
    """A flow of several calls, whose step is one iteration of all of them."""
    lora_rank: int | None = None

    @classmethod
    def of(cls, plan: "Plan") -> "Work":
        if not (plan.flow and plan.cluster):
            return cls()
        call, cluster = _main_call(plan.flow), plan.cluster
        sizes = call.seq_len, call.global_batch, cluster.gpus
        return cls(call.model, *sizes, cluster.device, plan.flow, call.lora_rank)

    def over(self, other: "Work") -> "Work":
        """Return a copy whose unknown fields are taken from `other`."""
        return replace(other, **{k: value for k, value in vars(self).items() if value is not None})

    def known(self) -> Mapping[str, float]:
        """Return the columns with which to fill a log that does not give them."""
        values = {"seq_len": self.seq_len, "global_batch": self.global_batch, "gpus": self.gpus}
        if self.flow and self.mean_seq_len != self.seq_len:
            values["mean_seq_len"] = self.mean_seq_len
        return {name: value for name, value in values.items() if value}

    @property
    def mean_seq_len(self) -> int | None:
        """The tokens to expect in a sequence, where none were counted."""
        call = self.flow and _main_call(self.flow)
        # A measured throughput never rests on lengths that were only assumed.
        call = call and replace(call, assumes_lengths=False)
        return call.mean_tokens if call and call.mean_tokens < call.seq_len else self.seq_len

    def flops_per_s(self, step_s: float | None, tokens_per_s: float | None) -> float | None:
        """Return the whole job's model FLOPs per second, given the tokens that it trains on."""
        if not (self.model and self.seq_len and tokens_per_s):
            return None
        if self.flow and len(self.flow.calls) > 1:
            # Every call works on sequences of the length that was measured, if on more or fewer.
            length = float(self.mean_seq_len or 1)
            if step_s and self.global_batch:
                length = tokens_per_s * step_s / self.global_batch
            each = (flops_per_token(call, length) * call.global_batch for call in self.flow.calls)
            return tokens_per_s * sum(each) / _main_call(self.flow).global_batch
        call = Call("train", "train", self.model, 1, self.seq_len, lora_rank=self.lora_rank or 0)
        if self.flow:
            planned = self.flow.calls[0]
            call = replace(call, kind=planned.kind, scalar_head=planned.scalar_head)
        return tokens_per_s * flops_per_token(call, self.seq_len)

    def mfu(self, flops_per_s: float | None) -> float | None:
        if not (flops_per_s and self.gpus and self.device):
            return None
        return share_of_peak(flops_per_s / self.gpus, self.device)


def _main_call(flow: Flow) -> Call:
    return next((call for call in flow.calls if call.kind == "train"), flow.calls[0])

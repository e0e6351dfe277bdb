"""The planner's input: a model, a cluster and a flow, built from flags or from a recipe."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, replace
from typing import TYPE_CHECKING

from meshwright.base.errors import InputError
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import Kind, option, options_of
from meshwright.spec.layout import Pin
from meshwright.spec.options import Batch, JobOptions

# Every recipe loads this module, and most never need a model.
if TYPE_CHECKING:
    from meshwright.spec.flow import Call
    from meshwright.spec.model import Model

__all__ = ["MAX_PLANNED_GPUS", "Batch", "Job", "Pin", "WrittenCall"]

MAX_PLANNED_GPUS = 131_072


@dataclass(frozen=True)
class WrittenCall:
    """A call of a flow that the user writes. Its edges follow from `reads` and `writes`."""

    name: str = option(MISSING, "The call's name in the plan.")
    kind: Kind = option(MISSING, "What it does with its model.")
    model: str = option(
        "actor", "A key of `models`. Calls that name the same one share its weights."
    )
    reads: tuple[str, ...] = option(
        (), "Data of this iteration. `prompts` and `data` come from outside the flow."
    )
    reads_previous: tuple[str, ...] = option(
        (), "Data of the previous iteration, which makes the flow asynchronous."
    )
    writes: tuple[str, ...] = option((), "Data that other calls may read.")
    scalar_head: bool = option(
        False, "Whether the model gives one number per token, as a critic does."
    )
    sequences_per_prompt: int | None = option(
        None, "Sequences for each prompt, where that differs from `batch.samples_per_prompt`."
    )


@dataclass(frozen=True)
class Job(JobOptions):
    """What to plan: a model, a cluster, a batch, and a flow such as `train`, `sft` or `grpo`.

    The options under a recipe's `plan`, such as `lora_rank`, are keywords too.
    """

    model: "Model"
    cluster: Cluster
    flow: str | tuple[WrittenCall, ...] = "train"
    models: Mapping[str, "Model"] = field(default_factory=dict)
    """Models that differ from `model`, by the flow's name for them, such as `critic`."""
    batch: Batch = field(default_factory=Batch)
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """By call name; `*` pins every call."""
    all_gpus: bool = False
    """Whether a flow of one call must take every GPU, as a role's ranks do."""

    def unquantised(self) -> "Job":
        """Return the job for an engine that converts a checkpoint's weights to the job's dtype."""
        if not any(model.quantisation for model in (self.model, *self.models.values())):
            return self
        models = {name: replace(model, quantisation=None) for name, model in self.models.items()}
        return replace(self, model=replace(self.model, quantisation=None), models=models)

    def pin(self, call: "Call") -> Pin:
        """Return the job's pins for a call, merged and checked. The call's own pin beats `*`."""
        common = Pin(recompute=self.recompute) | self.pins.get("*", Pin())
        if call.kind == "generate":
            share = self.gpu_memory_utilization
            percent = round(100 * share) if share else None
            common |= Pin(micro_batch=self.max_num_seqs, memory_percent=percent)
        pin = common.for_kind(call.kind) | self.pins.get(call.name, Pin())
        if self.rollout_gpus and call.kind == "generate":
            if pin.gpus not in (None, self.rollout_gpus):
                message = f"{call.name} is pinned to {pin.gpus} GPUs, and rollout_gpus is"
                raise InputError(f"{message} {self.rollout_gpus}", remedy="Leave one out.")
            pin |= Pin(gpus=self.rollout_gpus)
        _check_pin(pin, call)
        return pin


def _check_pin(pin: Pin, call: "Call") -> None:
    for key in options_of(Pin):
        value, most = getattr(pin, key.name), min(key.most, MAX_PLANNED_GPUS)
        if isinstance(value, int) and not key.least <= value <= most:
            raise InputError(
                f"{call.name} is pinned to {key.name} {value}",
                remedy=f"It must be from {key.least} to {most}.",
            )
        key.check(value, "plan", "pins", call.name)
    if call.kind != "train" and (pin.recompute not in (None, "none") or pin.zero in (1, 2)):
        raise InputError(f"{call.name} does not train, so it has no recompute and no ZeRO 1 or 2")

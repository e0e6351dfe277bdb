"""The knobs of MaxText."""

from collections.abc import Iterator, Sequence

from meshwright.engines.knobs.base import (
    Alternative,
    EngineKnobs,
    Knob,
    holds,
    layout_key,
)
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall
from meshwright.spec.layout import divisors
from meshwright.spec.rules import Rule

_POLICIES = {"selective": "minimal", "full": "full"}
_BATCH, _PASSES = "per_device_batch_size", "gradient_accumulation_steps"


def _write_policy(new: PlannedCall) -> Values:
    return {"remat_policy": _POLICIES[new.layout.recompute]}


class MaxTextKnobs(EngineKnobs):
    adds_to_config = False

    def flag(self, name: str) -> str:
        return name

    def _size(self, link: str, axis: str) -> int:
        return int(self.value(f"{link}_{axis}_parallelism", 1))

    @property
    def _slice_gpus(self) -> int:
        return self._size("ici", "fsdp") * self._size("ici", "tensor")

    @property
    def _slices(self) -> int:
        return self._size("dcn", "fsdp") * self._size("dcn", "data")

    def knobs(self) -> Iterator[Knob]:
        if self.layout.pp > 1:
            return
        yield self.knob("recompute", _POLICIES, write=_write_policy)
        yield self.knob("micro_batch", self.micro_batches(), write=self._write_batch)
        # Only a mesh of tensor parallelism and FSDP within slices, and replicas across them.
        if self._slice_gpus * self._slices == self.layout.gpus and self.layout.zero == 3:
            most_tp = min(self.cluster.gpus_per_node, self._slice_gpus - 1)
            write = layout_key("ici_tensor_parallelism", "tp")
            yield self.knob("tp", divisors(self._slice_gpus, most_tp), write=write)
            counts = divisors(self._slices, self._slices - 1)
            groups = [self._size("ici", "fsdp") * count for count in counts]
            yield self.knob("fsdp_group", [0, *groups], write=self._write_slices)

    def _fills(self, name: str) -> bool:
        """Return whether an axis is -1, and so takes the devices that the others leave."""
        source = self.source(name)
        return str(source.setting.value if source else self.engine.engine_defaults[name]) == "-1"

    def _write_slices(self, new: PlannedCall) -> Values:
        within = self._slice_gpus // new.layout.tp
        sharing = (new.layout.fsdp_group or new.layout.dp) // within
        sizes = {"dcn_fsdp_parallelism": sharing, "dcn_data_parallelism": self._slices // sharing}
        if self._fills("dcn_fsdp_parallelism"):
            del sizes["dcn_fsdp_parallelism"]
        elif self._fills("dcn_data_parallelism"):
            del sizes["dcn_data_parallelism"]
        return sizes

    def _write_batch(self, new: PlannedCall) -> Values:
        batch = self.exported(new, _BATCH)[_BATCH]
        return {_BATCH: int(batch) if batch % 1 == 0 else batch}

    def following(self, new: PlannedCall) -> Values:
        found: Values = {}
        if self.changed(new, "tp") and not self._fills("ici_fsdp_parallelism"):
            found["ici_fsdp_parallelism"] = self._slice_gpus // new.layout.tp
        if self.changed(new, "dp", "micro_batch"):
            found |= self._write_batch(new) | {_PASSES: new.micro_batches}
        return found

    def rules(self) -> Sequence[Rule]:
        own = [holds(lambda x: (x.tp == self.layout.tp) | (x.fsdp_group == 0))]
        if self.actor.dtype == "fp8":  # Delayed scaling cannot accumulate gradients.
            own.append(holds(lambda x: x.dp * x.micro_batch == self.actor.global_batch))
        return (*super().rules(), *own)

    def alternatives(self) -> Iterator[Alternative]:
        if self.could_train_in_fp8:
            yield Alternative("quantization=fp8", "trains in fp8", {"dtype": "fp8"})

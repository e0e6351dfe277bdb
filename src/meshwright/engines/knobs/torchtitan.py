"""The knobs of torchtitan, under the names that the job's own release has for them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from meshwright.engines.external.torchtitan import ASYNC_TP, LOCAL_BATCH, REPLICATE, SHARD
from meshwright.engines.importers.torchtitan import OLDER_NAMES
from meshwright.engines.knobs.base import (
    Alternative,
    EngineKnobs,
    Knob,
    constant,
    holds,
    layout_key,
)
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall
from meshwright.spec.rules import Rule

_DEGREES = {"tp": "tensor", "cp": "context", "ep": "expert"}
_BATCH = "training.global_batch_size"
_PASS_TOKENS, _STEP_TOKENS = (
    f"training.num_tokens_per_{what}" for what in ("microbatch_per_dp_rank", "train_step")
)
_MODE, _POLICY = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
_COMPILE = "compile.enable"


class TorchtitanKnobs(EngineKnobs):
    @cached_property
    def written(self) -> set[str]:
        """The names of the settings as the job spells them."""
        sources = (each for found in self.sheet.sources.values() for each in found)
        return {self.sheet.key(each.setting.key) for each in sources}

    @property
    def accumulates(self) -> bool:  # type: ignore[override]
        """Accumulation came with the release that renamed `batch_size`."""
        return "training.batch_size" not in self.written

    def name(self, setting: str) -> str:
        """Return a setting's name in the job's release."""
        names = (setting, *OLDER_NAMES.get(setting, ()))
        if stated := next((name for name in names if name in self.written), None):
            return stated
        section = setting.partition(".")[0]
        has_section = any(name.startswith(f"{section}.") for name in self.written)
        if has_section or "module" in self.written or len(names) == 1:
            return setting
        return names[-1] if "context" in setting else names[1]

    def knobs(self) -> Iterator[Knob]:
        x = self.layout
        if x.pp == 1:
            for key, word in _DEGREES.items():
                name = self.name(f"parallelism.{word}_parallel_degree")
                if key == "tp" or name in self.written or (key == "ep" and self.model.experts):
                    yield self.degree(key, write=layout_key(name, key))
            if self.accumulates:
                yield self.knob("micro_batch", self.micro_batches(), write=self._write_batch)
            if self.stated(REPLICATE) and x.zero == 3:
                node = self.cluster.gpus_per_node
                groups = [0, *(node << n for n in range(8) if node << n < x.gpus)]
                yield self.knob("fsdp_group", groups, write=self._write_mesh)
        # Where it is a subcommand or a part of a config function, no setting can change it.
        source = self.source(_MODE)
        if (source and source.holder) or self.sheet.entry.config or self.sheet.entry.printed:
            yield self.knob("recompute", ("none", "selective", "full"), write=self._write_mode)
        components = self.value("compile.components")
        if (not self.actor.compile and components is None) or "model" in str(components):
            yield self.switch("compile", {self.name(_COMPILE): True})
        if self.actor.offload_parameters:
            settings, also = {"training.enable_cpu_offload": False}, {"offload_optimizer": False}
            yield self.knob("offload_parameters", [False], write=constant(settings), also=also)

    def _write_mode(self, new: PlannedCall) -> Values:
        mode = new.layout.recompute
        has_policy = self.stated(_POLICY) or "module" not in self.written
        return {_MODE: mode} | ({_POLICY: "op"} if mode == "selective" and has_policy else {})

    def _write_batch(self, new: PlannedCall) -> Values:
        if _PASS_TOKENS in self.written:
            return {_PASS_TOKENS: new.layout.micro_batch * new.call.seq_len}
        return {self.name(LOCAL_BATCH): new.layout.micro_batch}

    def _write_mesh(self, new: PlannedCall) -> Values:
        found = self.exported(new, REPLICATE, SHARD)
        if self.value(SHARD, -1) == -1:
            del found[SHARD]
        if found[REPLICATE] == self.value(REPLICATE, 1):
            del found[REPLICATE]
        return {self.name(name): value for name, value in found.items()}

    def following(self, new: PlannedCall) -> Values:
        if not self.changed(new, "dp", "micro_batch"):
            return {}
        found = self._write_mesh(new) | ({} if self.accumulates else self._write_batch(new))
        if new.micro_batches > 1 and _PASS_TOKENS in self.written:
            found[_STEP_TOKENS] = new.step_batch * new.call.seq_len
        elif new.micro_batches > 1:
            found[_BATCH] = new.step_batch
        if new.layout.tp == 1 and self.value(ASYNC_TP):
            found[self.name(ASYNC_TP)] = False
        return found

    def rules(self) -> Sequence[Rule]:
        return (*self.engine.layout_rules, holds(lambda x: (x.cp == 1) | (x.zero > 0)))

    def alternatives(self) -> Iterator[Alternative]:
        if self.could_train_in_fp8:
            choice = {"dtype": "fp8", "compile": True}
            yield Alternative("the float8 converter, compiled", "trains in fp8", choice)
        if not self.actor.tp_overlap:
            choice = {"tp_overlap": True, "compile": True}
            how = "enable_async_tensor_parallel, compiled"
            yield Alternative(how, "needs NVLink and a recent PyTorch", choice)

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        saves = self.value("checkpoint.enable") or self.value("checkpoint.enable_checkpoint")
        if saves and self.changed(new, "dp"):
            yield (
                "A checkpoint's weights and optimizer follow the new layout, but its data loader "
                'needs the old dp. Resume with checkpoint.exclude_from_loading = ["dataloader"].'
            )

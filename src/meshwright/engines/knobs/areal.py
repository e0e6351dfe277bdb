"""The knobs of AReaL, whose degrees and split of the GPUs stand in its backends' strings."""

import re
from collections.abc import Iterator

from meshwright.engines.external.areal import backends
from meshwright.engines.external.areal.rows import TOKENS
from meshwright.engines.knobs.base import Alternative, Knob
from meshwright.engines.knobs.rl import RolloutKnobs
from meshwright.engines.shared import rl_rows
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall

_SECTIONS = {"actor": "actor", "reference": "ref", "critic": "critic"}


class AReaLKnobs(RolloutKnobs):
    config_may_lack_keys = True

    @property
    def uses_vllm(self) -> bool:
        return backends.uses_vllm(self.sheet.values)

    @property
    def sections(self) -> list[str]:
        """The sections of the calls that run in the actor's processes."""
        return [_SECTIONS[self.flow.call(name).weights] for name in self.trainers]

    def knobs(self) -> Iterator[Knob]:
        trainer = backends.stated_backend("actor", self.sheet.values)
        # A colocated job and other backends have strings that we do not write.
        is_usual = (
            trainer
            and trainer.name in ("fsdp", "megatron")
            and not (self.generator and self.is_colocated)
        )
        if is_usual:
            keys = ["tp", "cp"]
            if self.on_megatron and self.layout.vpp == 1:
                keys += ["pp", "ep"]
            yield from (self.degree(key, write=self._write_backends) for key in keys)
        if self.actor.token_budget:
            yield self.knob("token_budget", self.token_budgets(), write=self._write_tokens)
        for call in map(self.flow.call, self.trainers):
            if call.kind == "train":
                name = f"{_SECTIONS[call.weights]}.gradient_checkpointing"
                yield self.knob("recompute", ("none", "full"), name, calls=[call.name])
        if not self.generator:
            return
        uses_vllm = self.uses_vllm
        yield self.server_memory(
            "vllm.gpu_memory_utilization" if uses_vllm else "sglang.mem_fraction_static"
        )
        if is_usual and self.value("sglang.dp_size", 1) == 1:
            yield from self.server_tp(self._write_backends)
            yield from self.split(self._write_backends)
        if not self.generator.cuda_graphs:
            name = "vllm.enforce_eager" if uses_vllm else "sglang.disable_cuda_graph"
            yield self.switch("cuda_graphs", {name: False})

    def _write_backends(self, new: PlannedCall) -> Values:
        """Return the backends' strings. A section that refers to the actor's follows by itself."""
        actor, found = new.for_call(new.actor), {}
        trainer, server = backends.trainer_text(actor), ""
        if self.generator:
            server = backends.server_text(new.for_call(new.flow.call(self.generator.name)))
        if backends.setting_of("actor", self.sheet.values) == "allocation_mode":
            old = str(self.value("allocation_mode"))
            if not re.search("fsdp|megatron", old) and "(" not in trainer:
                trainer = trainer.partition(":")[2]
            text = "+".join(filter(None, (server, trainer)))
            # The first releases put a dot after a backend's name.
            return {"allocation_mode": text if ":" in old else text.replace(":", ".")}
        if self.changed(actor, "dp", "tp", "pp", "cp", "ep"):
            names = (f"{section}.backend" for section in self.sections)
            found = dict.fromkeys(filter(self.literal, names), trainer)
        if server:
            found["rollout.backend"] = backends.as_the_user_wrote(
                "rollout.backend", lambda _: server, new
            )
        return found

    def _write_tokens(self, new: PlannedCall) -> Values:
        names = filter(self.literal, (f"{section}.{TOKENS}" for section in self.sections))
        return dict.fromkeys([f"actor.{TOKENS}", *names], rl_rows.micro_batch_tokens(new))

    def following(self, new: PlannedCall) -> Values:
        # Its limit counts the tokens of all ranks that share a sequence.
        return self._write_tokens(new) if new.call.token_budget and self.changed(new, "cp") else {}

    def alternatives(self) -> Iterator[Alternative]:
        if self.generator and not self.is_colocated:
            yield from self.asynchronous("rollout.max_head_offpolicyness=1", "async")
        if not self.uses_vllm:
            yield from self.fp8_cache("sglang.kv_cache_dtype=fp8_e4m3")

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        recovers = self.value("recover.mode", "disabled") not in ("disabled", "off")
        if recovers and self.changed(new, "dp"):
            yield "Recovery needs the dp that saved the data loader's state. Start a new trial."

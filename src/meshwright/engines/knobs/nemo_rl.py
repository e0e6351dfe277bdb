"""The knobs of NeMo RL."""

from collections.abc import Iterator, Sequence

from meshwright.engines.external.nemo_rl.rows import APART, GENERATION, VLLM
from meshwright.engines.knobs.base import Alternative, Knob, holds, layout_key
from meshwright.engines.knobs.rl import RolloutKnobs
from meshwright.engines.shared import rl_rows, rules
from meshwright.engines.shared.megatron_options import DEGREES
from meshwright.engines.shared.rl import CRITIC
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall, find_call
from meshwright.spec.rules import Rule

_MULTIPLE = "policy.make_sequence_length_divisible_by"


class NemoRLKnobs(RolloutKnobs):
    adds_to_config = False
    config_may_lack_keys = True

    @property
    def backend(self) -> str:
        return f"policy.{'megatron_cfg' if self.on_megatron else 'dtensor_cfg'}"

    @property
    def batching(self) -> str:
        is_dynamic = self.value("policy.dynamic_batching.enabled")
        return f"policy.{'dynamic_batching' if is_dynamic else 'sequence_packing'}"

    def knobs(self) -> Iterator[Knob]:
        if not find_call(self.flow, CRITIC):  # A critic's settings refer to the policy's in part.
            yield from self._degrees()
        for call in (call for call in self.flow.calls if call.kind == "train"):
            write = self._write_checkpointing
            yield self.knob("recompute", ("none", "full"), write=write, calls=[call.name])
        if self.actor.token_budget:
            yield self.knob("token_budget", self.token_budgets(), write=self._write_tokens)
        elif self.flow.name != "dpo":
            name = "policy.train_micro_batch_size"
            yield self.knob("micro_batch", self.micro_batches(), name)
        if self.actor.offload and not self.on_megatron:
            yield self.switch("offload_optimizer", {f"{self.backend}.cpu_offload": False}, to=False)
        if self.generator and self.value(f"{GENERATION}.backend", "vllm") == "vllm":
            yield from self.server_tp(layout_key(f"{VLLM}.tensor_parallel_size", "tp"))
            yield self.server_memory(f"{VLLM}.gpu_memory_utilization")
            yield from self.split(self._write_split)
            if not self.generator.cuda_graphs:
                yield self.switch("cuda_graphs", {f"{VLLM}.enforce_eager": False})

    def _degrees(self) -> Iterator[Knob]:
        if not self.on_megatron:
            if not self.actor.lora_rank and not self.value(f"{self.backend}.custom_parallel_plan"):
                yield self.degree("tp", f"{self.backend}.tensor_parallel_size")
            return
        stages = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
        is_uneven = any(self.value(f"{self.backend}.{name}") for name in stages)
        for key in ("tp", "pp", "ep"):
            if key != "pp" or not (is_uneven or self.layout.vpp > 1):
                yield self.degree(key, f"{self.backend}.{DEGREES[key]}")

    def _write_checkpointing(self, new: PlannedCall) -> Values:
        section = self.backend.replace("policy", "value") if new.call.scalar_head else self.backend
        return {f"{section}.activation_checkpointing": new.layout.recompute != "none"}

    def _write_tokens(self, new: PlannedCall) -> Values:
        tokens, scoring = rl_rows.micro_batch_tokens(new), f"{self.batching}.logprob_mb_tokens"
        found = {f"{self.batching}.train_mb_tokens": tokens}
        critics = f"{self.batching}.train_mb_tokens".replace("policy", "value")
        if new.has(CRITIC) and self.stated(critics):
            found[critics] = tokens
        is_raised = new.call.token_budget > self.actor.token_budget
        if self.generator and is_raised == (self.number(scoring) < tokens):
            found[scoring] = tokens
        return found

    def _write_split(self, new: PlannedCall) -> Values:
        nodes, each = self.now.nodes(self.cluster.gpus - new.layout.gpus)
        found = {f"{APART}.gpus_per_node": each}
        if self.cluster.nodes > 1:
            found[f"{APART}.num_nodes"] = nodes
        return found

    def following(self, new: PlannedCall) -> Values:
        found: Values = {}
        if self.changed(new, "tp"):
            source = self.source(_MULTIPLE)
            follows = source and f"{self.backend}.tensor" in str(source.setting.value)
            if not follows and self.number(_MULTIPLE, 1) % new.layout.tp:
                found |= self.exported(new, _MULTIPLE)
            is_split = new.layout.tp > 1
            if self.on_megatron or not is_split:
                found[f"{self.backend}.sequence_parallel"] = is_split
        if self.model.experts and self.on_megatron and self.changed(new, "tp", "ep"):
            found[f"{self.backend}.expert_tensor_parallel_size"] = new.expert_tp
        return found

    def rules(self) -> Sequence[Rule]:
        own = [rules.TP_DIVIDES_KV_HEADS, rules.TP_DIVIDES_MLP]
        scoring = self.value("policy.logprob_batch_size")
        if self.generator and scoring != self.value("policy.train_micro_batch_size"):
            own.append(holds(lambda x: x.tp < 4))  # From there on it insists on one size for both.
        return (*super().rules(), *rules.for_kind("train", *own))

    def alternatives(self) -> Iterator[Alternative]:
        if self.flow.name == "grpo":
            yield from self.asynchronous("grpo.async_grpo.enabled=true, not colocated", "async")
        yield from self.fp8_rollout(f"{VLLM}.precision=fp8")

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        saves = self.value("checkpointing.enabled")
        if saves and self.on_megatron and self.changed(new, "tp", "pp", "ep"):
            yield (
                "A checkpoint's weights follow the new layout, but its optimizer state may not. "
                "Give a new checkpointing.checkpoint_dir if loading fails."
            )

"""The knobs of verl, from release 0.1 on, and of its trainers for supervised fine-tuning."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from meshwright.engines.external.verl.reading import (
    ACTOR,
    DYNAMIC_BATCH,
    MODEL,
    REF,
    ROLLOUT,
    TOKEN_BUDGET,
)
from meshwright.engines.knobs.base import Alternative, Knob, checkpointing_switch, holds, layout_key
from meshwright.engines.knobs.rl import RolloutKnobs
from meshwright.engines.shared import rules
from meshwright.engines.shared.megatron_options import DEGREES
from meshwright.engines.shared.rl import CRITIC, REFERENCE
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall, find_call
from meshwright.spec.rules import Rule

_ULYSSES = "ulysses_sequence_parallel_size"
_OVERRIDES = "megatron.override_transformer_config"
_SINCE_0_5 = (
    "model_engine",
    "trainer.use_v1",
    "trainer.use_legacy_worker_impl",
    "trainer.v1.trainer_mode",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    f"{ROLLOUT}.cudagraph_capture_sizes",
    f"{ROLLOUT}.data_parallel_size",
    f"{ROLLOUT}.calculate_log_probs",
    "rollout.nnodes",
    f"{ACTOR}.megatron.use_mbridge",
    "algorithm.rollout_correction.rollout_is",
)
_SCORING_BUDGETS = [f"{each}.log_prob_max_token_len_per_gpu" for each in (ROLLOUT, REF)]
_RUNNING_SEQUENCES = (256, 512, 1024)


class VerlKnobs(RolloutKnobs):
    adds_to_config = False

    @cached_property
    def is_recent(self) -> bool:
        """Whether the job has a setting that came with release 0.5 or later."""
        return self.stated(*_SINCE_0_5)

    @cached_property
    def sections(self) -> dict[str, str]:
        """The section of each call in the training processes that has settings of its own."""
        calls = {
            ACTOR: self.actor,
            REF: find_call(self.flow, REFERENCE),
            "critic": find_call(self.flow, CRITIC),
        }
        return {call.name: section for section, call in calls.items() if call}

    def knobs(self) -> Iterator[Knob]:
        yield from self._megatron_knobs() if self.on_megatron else self._fsdp_knobs()
        yield from self._batch_knobs()
        if self.is_colocated:
            asleep = bool(self.actor.offload_trainer)
            yield self.knob("offload_trainer", [not asleep], write=self._write_sleep)
        if self.stated(f"{MODEL}.use_fused_kernels") and self.is_recent and not self.on_megatron:
            yield self.switch("fused_loss", {f"{MODEL}.use_fused_kernels": True})
        yield from self._rollout_knobs()

    def _fsdp_knobs(self) -> Iterator[Knob]:
        yield self.degree("cp", write=self._write_ulysses)
        for name, section in self.sections.items():
            if section != REF:
                model = MODEL if section == ACTOR else "critic.model"
                setting = f"{model}.enable_gradient_checkpointing"
                yield self.knob("recompute", ("none", "full"), setting, calls=[name])

    def _write_ulysses(self, new: PlannedCall) -> Values:
        found: Values = {}
        for section in map(self.sections.get, self.trainers):
            fsdp = "fsdp" if section == "critic" else "fsdp_config"
            names = [f"{section}.{_ULYSSES}", f"{section}.{fsdp}.{_ULYSSES}"]
            # The reference follows the actor, unless the job gives it a size of its own.
            usual = names[:1] if section and section != REF else []
            found |= dict.fromkeys([*filter(self.literal, names)] or usual, new.layout.cp)
        return found

    def _megatron_knobs(self) -> Iterator[Knob]:
        stages = ("num_layers_in_", "account_for_", "_layout", "virtual_pipeline")
        is_uneven = any(
            word in name and value for word in stages for name, value in self.sheet.values.items()
        )
        for key in DEGREES:
            if (key != "ep" or self.model.experts) and (key != "pp" or not is_uneven):
                yield self.degree(key, write=partial(self._write_degree, key))
        for name, section in self.sections.items():
            prefix = f"{section}.{_OVERRIDES}.recompute"
            if section != REF and (self.is_recent or self.stated(f"{prefix}_granularity")):
                names = [f"+{prefix}_{part}" for part in ("granularity", "method", "num_layers")]
                yield self.knob("recompute", ("none", "full"), *names, calls=[name])

    def _write_degree(self, key: str, new: PlannedCall) -> Values:
        sections = filter(None, map(self.sections.get, self.trainers))
        return {f"{each}.megatron.{DEGREES[key]}": getattr(new.layout, key) for each in sections}

    def _batch_knobs(self) -> Iterator[Knob]:
        if not self.actor.packing:
            yield self.knob("packing", [True], write=self._write_packing)
        also = {"packing": True, "logprob_micro_batch": 0}
        # Megatron's trainer learnt it in 0.4, two releases after FSDP's.
        has_budget = self.is_recent or self.stated(TOKEN_BUDGET) or self.actor.token_budget
        if has_budget or not self.on_megatron:
            budgets = self.token_budgets()
            yield self.knob("token_budget", budgets, write=self._write_budget, also=also)
        if not self.actor.token_budget:
            for name, section in self.sections.items():
                setting = "log_prob_micro_batch_size" if section == REF else "ppo_micro_batch_size"
                write = partial(self._write_micro_batch, f"{section}.{setting}")
                yield self.knob("micro_batch", self.micro_batches(), write=write, calls=[name])

    def _write_packing(self, new: PlannedCall) -> Values:
        models = [MODEL, *(["critic.model"] if new.has(CRITIC) else [])]
        return {f"{model}.use_remove_padding": True for model in models}

    def _write_budget(self, new: PlannedCall) -> Values:
        tokens = new.call.token_budget
        found: Values = {DYNAMIC_BATCH: True, TOKEN_BUDGET: tokens}
        if not self.actor.packing:
            found |= self._write_packing(new)
        switches = [f"{each}.log_prob_use_dynamic_bsz" for each in (ROLLOUT, REF)]
        switches += ["critic.use_dynamic_bsz"] if new.has(CRITIC) else []
        found |= dict.fromkeys(self._apart_from(DYNAMIC_BATCH, switches), True)
        is_raised = 0 < self.actor.token_budget < tokens
        critic = ["critic.ppo_max_token_len_per_gpu"] if new.has(CRITIC) else []
        for name in (*self._apart_from(TOKEN_BUDGET, _SCORING_BUDGETS), *critic):
            found[name] = max(self.number(name), tokens) if is_raised else tokens
        return found

    def _apart_from(self, leader: str, names: Sequence[str]) -> list[str]:
        """Return those of the settings that do not follow the actor's, as they do by default."""
        own = filter(self.literal, names)
        if self.sheet.entry.printed:  # A log prints the value that a reference had.
            return [name for name in own if self.value(name) != self.value(leader)]
        return list(own)

    def _write_micro_batch(self, name: str, new: PlannedCall) -> Values:
        """Write the size for one GPU or, where the job has the older setting, for all ranks."""
        if self.value(name) and not self.value(f"{name}_per_gpu"):
            return {name: new.layout.micro_batch * new.layout.dp}
        return {f"{name}_per_gpu": new.layout.micro_batch}

    def _write_sleep(self, new: PlannedCall) -> Values:
        sections = [f"{ACTOR}.fsdp_config", "critic.model.fsdp_config"]
        parts = ["param", "optimizer"]
        if self.on_megatron:
            sections, parts = [f"{ACTOR}.megatron", "critic.megatron"], [*parts, "grad"]
        elif self.value("model_engine") or self.stated("trainer.use_v1"):
            sections[1] = "critic.fsdp"
        if not new.has(CRITIC):
            del sections[1]
        asleep = bool(new.call.offload_trainer)
        names = [f"{each}.{part}_offload" for each in sections for part in parts]
        return {name: asleep for name in names if asleep or self.value(name)}

    def _rollout_knobs(self) -> Iterator[Knob]:
        if not self.generator or self.value(f"{ROLLOUT}.name") == "hf":
            return
        if self.value(f"{ROLLOUT}.data_parallel_size", 1) == 1:
            yield from self.server_tp(layout_key(f"{ROLLOUT}.tensor_model_parallel_size", "tp"))
        yield self.server_memory(f"{ROLLOUT}.gpu_memory_utilization")
        if self.value(f"{ROLLOUT}.name") != "trtllm" and self.flow.regime != "async":
            name = f"{ROLLOUT}.max_num_seqs"
            yield self.knob("micro_batch", _RUNNING_SEQUENCES, name, calls=self.generators)
        if not self.generator.cuda_graphs and self._may_use_graphs:
            yield self.switch("cuda_graphs", {f"{ROLLOUT}.enforce_eager": False})
        if self.stated("rollout.nnodes", "rollout.n_gpus_per_node"):
            yield from self.split(self._write_split)

    @property
    def _may_use_graphs(self) -> bool:
        """Whether graphs can go on alone. Before 0.5, verl refused them beside a freed cache."""
        return self.is_recent or self.value(f"{ROLLOUT}.free_cache_engine") is False

    def _write_split(self, new: PlannedCall) -> Values:
        found: Values = {}
        sizes = {"trainer": new.layout.gpus, "rollout": self.cluster.gpus - new.layout.gpus}
        for section, gpus in sizes.items():
            nodes, each = self.now.nodes(gpus)
            found |= {f"{section}.nnodes": nodes, f"{section}.n_gpus_per_node": each}
        return found

    def following(self, new: PlannedCall) -> Values:
        found: Values = {}
        moves_experts = self.on_megatron and self.model.experts and self.changed(new, "tp", "ep")
        for call in map(self.flow.call, self.trainers):
            section = self.sections.get(call.name)
            if section and moves_experts:
                found[f"{section}.megatron.expert_tensor_parallel_size"] = new.expert_tp
            older = f"{section}.{'log_prob' if section == REF else 'ppo'}_micro_batch_size"
            if self.value(older) and not new.call.token_budget and self.changed(new, "dp"):
                found |= self._write_micro_batch(older, new.for_call(call))
        if new.layout.cp < self.layout.cp and new.call.token_budget:
            for name in self._apart_from(TOKEN_BUDGET, _SCORING_BUDGETS):
                found[name] = max(self.number(name), new.call.token_budget)
        return found

    def rules(self) -> Sequence[Rule]:
        return (*super().rules(), *rules.for_kind("train", rules.TP_DIVIDES_KV_HEADS))

    def alternatives(self) -> Iterator[Alternative]:
        if self.generator and not self.generator.cuda_graphs and not self._may_use_graphs:
            how = f"{ROLLOUT}.enforce_eager=False (before verl 0.5, with free_cache_engine=False)"
            yield Alternative(how, "needs vLLM 0.8 or later", {"cuda_graphs": True})
        if not self.actor.fused_loss:
            yield Alternative(
                f"{MODEL}.use_fused_kernels=True", "needs verl 0.4 or later", {"fused_loss": True}
            )
        if self.flow.name != "remax":
            yield from self.asynchronous("verl's one_step_off_policy trainer", "one-step-off")
        yield from self.fp8_rollout(f"{ROLLOUT}.quantization=fp8")

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        if self.on_megatron and self.changed(new, "tp", "pp", "ep"):
            yield (
                "Checkpoints that verl saved for each rank load only under the same tp, pp and ep. "
                "Its distributed checkpoints follow the new layout."
            )
        if not self.on_megatron and self.changed(new, "gpus"):
            yield (
                f"FSDP checkpoints of {self.layout.gpus} ranks do not load on {new.layout.gpus}. "
                "Merge the last one with verl.model_merger, and start from that model."
            )


class VerlSftKnobs(RolloutKnobs):
    adds_to_config = False

    def knobs(self) -> Iterator[Knob]:
        if self.actor.token_budget:
            yield self.knob("token_budget", self.token_budgets(), write=self._write_budget)
        else:
            yield self.knob("micro_batch", self.micro_batches(), write=self._write_micro_batch)
        if self.on_megatron:
            for key, setting in DEGREES.items():
                if self.stated(name := f"engine.{setting}") and self.layout.vpp == 1:
                    yield self.degree(key, write=layout_key(name, key))
            return
        write = checkpointing_switch("model.enable_gradient_checkpointing")
        yield self.knob("recompute", ("none", "full"), write=write)
        if self.actor.packing:
            name = _ULYSSES if self.stated("model.partial_pretrain") else f"engine.{_ULYSSES}"
            yield self.degree("cp", write=layout_key(name, "cp"))

    def _write_budget(self, new: PlannedCall) -> Values:
        return {"data.max_token_len_per_gpu": new.call.token_budget}

    def _write_micro_batch(self, new: PlannedCall) -> Values:
        source = self.sheet.sources_of(["data.micro_batch_size_per_gpu"])
        if source and source[0].setting.key == "data.micro_batch_size":
            return {"data.micro_batch_size": new.layout.micro_batch * new.layout.gpus}
        return {"data.micro_batch_size_per_gpu": new.layout.micro_batch}

    def following(self, new: PlannedCall) -> Values:
        return {}

    def rules(self) -> Sequence[Rule]:
        splits_experts = holds(lambda x: (x.ep == 1) | (x.gpus % (x.pp * x.ep * x.tp) == 0))
        heads = rules.ULYSSES_DIVIDES_HEADS if self.layout.zero == 3 else rules.TP_DIVIDES_KV_HEADS
        return heads, rules.TP_DIVIDES_MLP, splits_experts

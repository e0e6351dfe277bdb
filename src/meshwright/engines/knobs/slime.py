"""The knobs of slime and its forks."""

from collections.abc import Iterator, Sequence

from meshwright.engines.knobs.base import Alternative, Knob, checkpointing_switch, layout_key
from meshwright.engines.knobs.megatron import ETP, MegatronTrainerKnobs
from meshwright.engines.knobs.rl import RolloutKnobs
from meshwright.engines.shared import rules
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall
from meshwright.spec.rules import Rule

_OWN_SERVERS = (
    "sglang-config",
    "prefill-num-servers",
    "rollout-external",
    "sglang-enable-dp-attention",
)


class SlimeKnobs(MegatronTrainerKnobs, RolloutKnobs):
    def flag(self, name: str) -> str:
        return f"--{name}"

    def knobs(self) -> Iterator[Knob]:
        if self.on_megatron:
            yield from self.degrees("tp", "pp", "cp", *(["ep"] if self.model.experts else []))
            yield self.recompute(partly=False)
            yield from self.optimizer_offload(is_offered=not self.actor.lora_rank)
        else:
            write = checkpointing_switch("gradient-checkpointing")
            yield self.knob("recompute", ("none", "full"), write=write)
        if self.value("qkv-format") != "bshd":  # That format has no packed sequences.
            yield self.knob(
                "token_budget", self.token_budgets(), "use-dynamic-batch-size", "max-tokens-per-gpu"
            )
        elif not self.actor.token_budget:
            yield self.knob(
                "micro_batch", self.micro_batches(), "micro-batch-size", calls=self.trainers
            )
        if self.generator and not any(map(self.value, _OWN_SERVERS)):
            yield from self.server_tp(layout_key("rollout-num-gpus-per-engine", "tp"))
            yield from self.split(self._write_split)
        if self.generator:
            yield self.server_memory("sglang-mem-fraction-static")
        if self.generator and not self.generator.cuda_graphs:
            yield self.switch("cuda_graphs", {"sglang-disable-cuda-graph": False})

    def _write_split(self, new: PlannedCall) -> Values:
        nodes, each = self.now.nodes(new.layout.gpus)
        return {
            "actor-num-nodes": nodes,
            "actor-num-gpus-per-node": each,
            "rollout-num-gpus": self.cluster.gpus - new.layout.gpus,
        }

    def following(self, new: PlannedCall) -> Values:
        found = self.chunk_settings(new)
        if self.layout.tp == 1 < new.layout.tp:
            found["sequence-parallel"] = True
        if self.model.experts and self.changed(new, "tp", "ep"):
            found[ETP] = new.expert_tp
        scoring = self.number("log-probs-max-tokens-per-gpu")
        if scoring and scoring * new.layout.cp < self.actor.seq_len <= scoring * self.layout.cp:
            found["log-probs-max-tokens-per-gpu"] = new.call.token_budget
        return found

    def rules(self) -> Sequence[Rule]:
        return (*super().rules(), *rules.for_kind("train", rules.TP_DIVIDES_KV_HEADS))

    def alternatives(self) -> Iterator[Alternative]:
        if self.generator:
            yield from self.asynchronous("train_async.py, without --colocate", "one-step-off")
            yield from self.fp8_rollout("--hf-checkpoint with the model's FP8 weights")
            yield from self.fp8_cache("--sglang-kv-cache-dtype fp8_e4m3")

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        if self.changed(new, "tp", "pp", "ep") and self.value("ckpt-format") == "torch":
            yield "Convert checkpoints in the torch format to the new tp, pp and ep first."
        elif self.changed(new, "tp", "pp", "ep") and self.stated("load"):
            yield (
                "The weights in --load follow the new layout. If its optimizer state was saved by "
                "data-parallel rank, resume with --no-load-optim."
            )

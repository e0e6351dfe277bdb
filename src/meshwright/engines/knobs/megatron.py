"""The knobs of Megatron-LM and its forks, some of which slime's trainer shares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from meshwright.cost.layouts import Layouts
from meshwright.engines.external import megatron
from meshwright.engines.knobs.base import (
    Alternative,
    EngineKnobs,
    Knob,
    constant,
    holds,
    last_resort,
)
from meshwright.engines.shared import megatron_options, rules
from meshwright.engines.shared.megatron_stages import ENDS_COUNT, VPP
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall
from meshwright.spec.layout import divisors
from meshwright.spec.rules import Rule

_DEGREES = {key: name.replace("_", "-") for key, name in megatron_options.DEGREES.items()}
ETP = "expert-tensor-parallel-size"
_CHUNK_LAYERS = "num-layers-per-virtual-pipeline-stage"
_OWN_STAGES = (
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers", "num-layer-list"),
    *("pipeline-model-parallel-layout", "pp-partition-method", "standalone-embedding-stage"),
    *ENDS_COUNT,
    *("hybrid-layer-pattern", "hybrid-override-pattern", "noop-layers", "no-pipeline-parallel"),
)
_BEFORE_2024 = (
    *("deepspeed", "checkpoint-activations", "activations-checkpoint-method", "DDP-impl"),
    *("model-parallel-size", "data-impl", "fp8-hybrid", "use-legacy-models"),
)
_SINCE_MEGATRON_CORE = (
    *("use-mcore-models", "ckpt-format", "attention-backend", "tp-comm-overlap", "fp8-format"),
    *("transformer-impl", "cross-entropy-loss-fusion", "manual-gc", "moe-grouped-gemm"),
    *(_DEGREES["cp"], ETP),
)
_DEEPSPEED_BATCH = "deepspeed-config.train_micro_batch_size_per_gpu"
_DEEPSPEED_PASSES = "deepspeed-config.gradient_accumulation_steps"
_OFFLOADING = {"optimizer-cpu-offload": True, "use-precision-aware-optimizer": True}
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_CONNECT = f"Export {_CONNECTIONS}=1, without which Megatron does not start with tp or cp."
_NEEDING_INTERLEAVING = ("overlap-param-gather-with-optimizer-step", "delay-wgrad-compute")
_FIXING_RECOMPUTE = (
    "distribute-saved-activations",
    "moe-layer-recompute",
    "cpu-offloading-num-layers",
)
_RULES = (
    *megatron.RULES,
    megatron.BIASED_EXPERTS_WHOLE,
    rules.TP_DIVIDES_KV_HEADS,
    rules.SEQUENCE_DIVIDES,
)


class MegatronTrainerKnobs(EngineKnobs):
    """The knobs that every program with Megatron's flags has."""

    @property
    def has_own_stages(self) -> bool:
        """Whether the job divides its layers by hand, for the pipeline that it has."""
        return any(map(self.value, _OWN_STAGES)) or bool(self.model.layers % self.layout.pp)

    def degrees(self, *keys: str) -> Iterator[Knob]:
        for key in keys:
            knob = self.degree(key, _DEGREES[key])
            if key in ("tp", "cp") and not self._has_one_connection:
                # A log does not show the variable, which nearly every job sets.
                yield replace(knob, last_resort=not self.sheet.entry.is_logged, needs=_CONNECT)
            elif key != "pp" or not self.has_own_stages:
                yield knob

    @cached_property
    def _has_one_connection(self) -> bool:
        """Whether the job has the variable on which Megatron insists for tp and cp."""
        if self.layout.tp * self.layout.cp > 1 or self.cluster.device.chip == "blackwell":
            return True
        command = self.sheet.entry.command
        passed = (s.text for each in (command.wrappers if command else ()) for s in each.settings)
        return self.variable(_CONNECTIONS) == "1" or any(_CONNECTIONS in text for text in passed)

    def recompute(self, *, partly: bool) -> Knob:
        choices = [{"recompute": mode, "recompute_layers": 0} for mode in ("none", "full")]
        if partly:
            chunk = self.model.layers // (self.layout.pp * self.layout.vpp)
            counts = sorted({chunk * eighths // 8 for eighths in range(1, 8)} - {0})
            choices += [{"recompute": "full", "recompute_layers": count} for count in counts]
        calls = (name for name in self.trainers if self.flow.call(name).kind == "train")
        return Knob("recompute", choices, self._write_recompute, tuple(calls))

    def _write_recompute(self, new: PlannedCall) -> Values:
        if self.value("checkpoint-activations") or self.value("deepspeed"):
            return {
                "checkpoint-activations": new.layout.recompute == "full",
                "deepspeed-activation-checkpointing": False,
            }
        if self.value("activations-checkpoint-method"):
            return {"activations-checkpoint-method": None}
        found = self.exported(new, "recompute-granularity")
        if self.value("recompute-activations"):  # It stands for the granularity `selective`.
            found["recompute-activations"] = False
        return found | self.exported(new, "recompute-method", "recompute-num-layers")

    def optimizer_offload(self, is_offered: bool) -> Iterator[Knob]:
        if self.actor.offload:
            names = ("optimizer-cpu-offload", "overlap-cpu-optimizer-d2h-h2d")
            yield self.switch("offload_optimizer", dict.fromkeys(names, False), to=False)
        elif is_offered and self.actor.optimizer == "adamw":
            yield last_resort(self.switch("offload_optimizer", _OFFLOADING))

    def chunk_settings(self, new: PlannedCall) -> Values:
        found: Values = {}
        if self.changed(new, "pp", "vpp") and (new.layout.vpp > 1 or self.layout.vpp > 1):
            is_interleaved = new.layout.vpp > 1
            if self.value(VPP) and not self.value(_CHUNK_LAYERS):
                found[VPP] = new.layout.vpp if is_interleaved else None
            else:
                found[_CHUNK_LAYERS] = new.layers_per_chunk if is_interleaved else None
        return found


class MegatronKnobs(MegatronTrainerKnobs):
    @cached_property
    def is_old(self) -> bool:
        """Whether the job has flags that Megatron dropped by 2024, or a log lacks later ones."""
        if self.sheet.entry.printed:
            return bool(self.value("deepspeed")) or not self.stated("overlap-param-gather")
        return any(map(self.value, _BEFORE_2024))

    @cached_property
    def has_transformer_engine(self) -> bool:
        is_local = self.value("transformer-impl") == "local" or self.sheet.entry.runs("mindspeed")
        on_nvidia = self.cluster.device.vendor == "nvidia"
        return on_nvidia and not (self.is_old or is_local) and self.stated(*_SINCE_MEGATRON_CORE)

    def knobs(self) -> Iterator[Knob]:
        x, is_deepspeed = self.layout, bool(self.value("deepspeed"))
        has_cp = self.has_transformer_engine or (self.stated(_DEGREES["cp"]) and not self.is_old)
        if x.zero < 3:
            yield from self.degrees("tp")
            if has_cp and not self.value("reset-attention-mask"):
                yield from self.degrees("cp")
        if x.zero < 2:
            yield from self.degrees("pp")
        if self.model.experts and not is_deepspeed:
            yield from self.degrees("ep")
        if not self.actor.token_budget:
            yield self.knob("micro_batch", self.micro_batches(), "micro-batch-size")
        yield from self._recompute()
        if not (self.has_own_stages or is_deepspeed or x.zero > 1):
            yield self.knob("vpp", divisors(self.model.layers, 8), write=self.chunk_settings)
        if not is_deepspeed and (not self.is_old or self.stated("use-distributed-optimizer")):
            yield from self._newer_knobs()

    def _recompute(self) -> Iterator[Knob]:
        older = ("deepspeed", "checkpoint-activations", "activations-checkpoint-method")
        if any(map(self.value, older)):
            yield self.recompute(partly=False)
        elif not (self.actor.training_graphs or any(map(self.value, _FIXING_RECOMPUTE))):
            # With a fused attention kernel, recomputing the attention alone saves nothing.
            yield self.recompute(partly=not self.actor.ep_overlap)

    def _newer_knobs(self) -> Iterator[Knob]:
        actor = self.actor
        if self.layout.zero == 0 and actor.optimizer == "adamw":
            yield self.knob("zero", [1], "use-distributed-optimizer")
        if self.layout.tp > 1 and not self.value("sequence-parallel"):
            yield self.switch("sequence_parallel", {"sequence-parallel": True})
        if not (self.is_old or actor.dp_overlap):
            yield self.knob("dp_overlap", [True], write=self._write_dp_overlap)
        has_fixed_shapes = not (
            self.flow.name == "sft" or actor.token_budget or self.value("decoder-seq-length")
        )
        may_overlap = self.has_transformer_engine and has_fixed_shapes and actor.dtype != "fp32"
        if may_overlap and not actor.tp_overlap and not self.model.experts:
            settings = {"tp-comm-overlap": True, "sequence-parallel": True}
            also = {"sequence_parallel": True}
            yield self.knob("tp_overlap", [True], write=constant(settings), also=also)
        yield from self.optimizer_offload(self.stated("optimizer-cpu-offload", "attention-backend"))

    def _write_dp_overlap(self, new: PlannedCall) -> Values:
        return {"overlap-grad-reduce": True, "overlap-param-gather": new.layout.zero > 0}

    def switches(self, x: Layouts) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        if self.layout.tp == 1 and not self.is_old:
            found["sequence_parallel"] = 1
        if self.model.experts and not self.value(ETP):
            found["etp"] = x.tp
        return found

    def following(self, new: PlannedCall) -> Values:
        x, found = new.layout, self.chunk_settings(new)
        if self.layout.tp == 1 < x.tp and not self.is_old:
            found["sequence-parallel"] = True
        if x.tp == 1 < self.layout.tp and self.value("tp-comm-overlap"):
            found["tp-comm-overlap"] = False
        if self.changed(new, "dp", "micro_batch"):
            found["global-batch-size"] = new.step_batch
            repeated = {_DEEPSPEED_BATCH: x.micro_batch, _DEEPSPEED_PASSES: new.micro_batches}
            found |= {name: value for name, value in repeated.items() if self.stated(name)}
        return found

    def rules(self) -> Sequence[Rule]:
        found = [*_RULES, *megatron_options.RULES]
        if self.model.experts:
            etp = self.number(ETP)
            found.append(holds(lambda x: (x.gpus // x.pp) % (x.ep * (etp or x.tp)) == 0))
        if self.value("deepspeed") and not self.stated(_DEEPSPEED_BATCH):
            # DeepSpeed's config repeats the micro-batch, and is not here to be changed.
            found.append(rules.only("this job", "micro_batch", self.layout.micro_batch))
        if copies := self.number("num-distributed-optimizer-instances"):
            found.append(holds(lambda x: x.dp * x.cp % copies == 0))
        if any(map(self.value, _NEEDING_INTERLEAVING)):
            found.append(holds(lambda x: x.vpp > 1))
        if self.value("defer-embedding-wgrad-compute"):
            found.append(holds(lambda x: (x.pp > 1) & (x.tp > 1)))
        if self.actor.ep_overlap:
            found.append(holds(lambda x: (x.ep > 1) & ((x.pp == 1) | (x.vpp > 1))))
        if ramp := self.value("rampup-batch-size"):
            sizes = [size for size in _numbers(ramp)[:2] if size]
            found += [holds(lambda x, n=size: n % (x.dp * x.micro_batch) == 0) for size in sizes]
        if self.is_old or self.value("no-overlap-p2p-communication"):
            found.append(holds(lambda x: (x.vpp == 1) | (x.pp > 2)))
        return found

    def alternatives(self) -> Iterator[Alternative]:
        actor = self.actor
        if self.is_old:
            return
        if self.could_train_in_fp8:
            how = "--fp8-format hybrid"
            yield Alternative(how, "trains in fp8", {"dtype": "fp8", "fp8_recipe": "delayed"})
        if actor.dtype in ("bf16", "fp8") and actor.grad_dtype != "bf16":
            yield Alternative(
                "--grad-reduce-in-bf16", "sums gradients in bf16", {"grad_dtype": "bf16"}
            )
        if actor.optimizer == "adamw" and actor.optimizer_dtype == "fp32":
            how = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
            yield Alternative(how, "narrows Adam's moments", {"optimizer_dtype": "bf16"})
        if actor.dispatcher == "alltoall" and megatron_options.has_fused_dispatch(self.cluster):
            how = "--moe-token-dispatcher-type flex --moe-enable-deepep"
            yield Alternative(how, "needs the package deep_ep", {"dispatcher": "deepep"})

    def warnings(self, new: PlannedCall) -> Iterator[str]:
        if not self.stated("load", "save", "pretrained-checkpoint"):
            return
        usual = "torch" if self.is_old else None
        stored = self.value("ckpt-format", "torch_dist" if self.value("use-dist-ckpt") else usual)
        if self.changed(new, "tp", "pp", "vpp", "ep") and stored != "torch_dist":
            unless = "" if stored else ", unless they are in the torch_dist format"
            yield f"Convert checkpoints to the new tp, pp and ep before you load them{unless}."
        if self.changed(new, "zero"):
            yield "Earlier checkpoints hold another optimizer's state: resume with --no-load-optim."


def _numbers(value: Any) -> list[int]:
    words = value if isinstance(value, list) else str(value).split()
    return [int(word) for word in map(str, words) if word.isdecimal()]

"""torchtitan: flags over one of its config functions. Later releases dropped these flags."""

from dataclasses import replace
from pathlib import Path

from meshwright.engines import limits
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import Command, Role
from meshwright.engines.planned import Planned
from meshwright.engines.spelling import Values, flags
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

FAMILIES = ("llama", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "gpt_oss")
# Its own config functions, by family, layers, hidden size, vocabulary, and whether they use fp8.
_CONFIGS = {
    ("llama", 32, 4096, 128256, False): ("llama3", "llama3_8b"),
    ("llama", 80, 8192, 128256, False): ("llama3", "llama3_70b"),
    ("llama", 126, 16384, 128256, True): ("llama3", "llama3_405b"),
    ("qwen3", 28, 1024, 151936, False): ("qwen3", "qwen3_0_6b"),
    ("qwen3", 28, 2048, 151936, False): ("qwen3", "qwen3_1_7b"),
    ("qwen3", 40, 5120, 151936, False): ("qwen3", "qwen3_14b"),
    ("qwen3", 64, 5120, 151936, False): ("qwen3", "qwen3_32b"),
    ("qwen3_moe", 48, 2048, 151936, False): ("qwen3", "qwen3_30b_a3b"),
    ("deepseek_v3", 61, 7168, 129280, False): ("deepseek_v3", "deepseek_v3_671b"),
    ("deepseek_v3", 61, 7168, 129280, True): ("deepseek_v3", "deepseek_v3_671b_float8"),
}
_RECOMPUTE = "activation_checkpoint"
_RULES = (
    limits.only("torchtitan", "zero", 0, 2, 3),
    limits.TP_DIVIDES_KV_HEADS,
    limits.TP_DIVIDES_MLP,
    limits.SEQUENCE_DIVIDES,
    Rule(
        lambda call, _, x: (x.pp == 1) | (not call.model.tied_embeddings),
        lambda _, __, x: f"torchtitan cannot tie embeddings across pp {x.pp} stages",
    ),
    Rule(
        lambda call, _, x: (x.pp <= call.model.layers) & (limits.micro_batches(call, x) >= x.pp),
        lambda call, _, x: (
            f"pp {x.pp} needs as many layers and micro-batches, "
            f"not {call.model.layers} and {limits.passes(call, x)}"
        ),
    ),
    *limits.when(lambda _, x: x.vpp > 1, limits.EVEN_STAGES, limits.WHOLE_ROUNDS),
    Rule(
        lambda _, __, x: (x.ep == 1) | ((x.zero > 0) & (x.ep % x.tp == 0)),
        lambda _, __, x: f"torchtitan's ep {x.ep} needs zero 2 or 3, and a multiple of tp {x.tp}",
    ),
)


def _config(call: Call) -> tuple[str, str] | None:
    model = call.model
    key = (model.family, model.layers, model.hidden, model.vocab, call.dtype == "fp8")
    return _CONFIGS.get(key) if model.experts in (0, 128, 256) else None


class Torchtitan(Exporter):
    name = "torchtitan"
    version = "0.3"
    flows = ("train",)
    dtypes = ("bf16", "fp8", "fp32")

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        limits.check_family(self.name, flow.calls[0].model, FAMILIES)
        return Space(framework="torchtitan", rules=_RULES)

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "-m", "torchtitan.train")

    def key(self, name: str) -> str:
        return name.lstrip("-").replace("-", "_").replace(".no_", ".")

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        call = planned.flow.calls[0]
        layout = planned.layout(call)
        interleaved = layout.vpp > 1
        parallelism = {
            "data_parallel_replicate_degree": 1 if layout.zero else layout.dp,
            "data_parallel_shard_degree": layout.dp if layout.zero else 1,
            "fsdp_reshard_after_forward": "always" if layout.zero == 3 else "never",
            "tensor_parallel_degree": layout.tp,
            "context_parallel_degree": layout.cp,
            "expert_parallel_degree": layout.ep,
            "pipeline_parallel_degree": layout.pp,
        }
        if layout.pp > 1:
            chunk = call.model.layers // (layout.pp * layout.vpp)
            parallelism |= {
                "pipeline_parallel_schedule": "Interleaved1F1B" if interleaved else "1F1B",
                "pipeline_parallel_layers_per_stage": chunk if interleaved else "None",
                "pipeline_parallel_first_stage_less_layers": 0,
                "pipeline_parallel_last_stage_less_layers": 0,
                "pipeline_parallel_microbatch_size": layout.micro_batch,
            }
        # A pipeline cuts the local batch into micro-batches; without one, it is the micro-batch.
        passes = limits.passes(call, layout) if layout.pp > 1 else 1
        fixed: Values = {f"parallelism.{key}": value for key, value in parallelism.items()}
        fixed |= {
            "training.local_batch_size": layout.micro_batch * passes,
            "training.global_batch_size": call.global_batch // call.minibatches,
            "training.seq_len": call.seq_len,
            "training.mixed_precision_param": "float32" if call.dtype == "fp32" else "bfloat16",
            "training.enable_cpu_offload": call.offload,
            "recompute": layout.recompute,
        }
        draft = Draft(fixed, needs=[("module",), ("config",)])
        if layout.pp > 1 or layout.ep > 1:
            draft.fixed["training.disable_cuda_graphs"] = True
        if "config" in given or not (config := _config(call)):
            precision = " in fp8" if call.dtype == "fp8" else ""
            draft.notes.append(f"The config function must build {call.model.name}{precision}.")
        else:
            draft.defaults = {"module": config[0], "config": config[1]}
            if config[1] == "llama3_405b" and layout.tp == 1:
                draft.defaults["compile.enable_async_tensor_parallel"] = False
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        recompute = values.pop("recompute")
        named: Values = {}
        for name, value in sorted(values.items(), key=lambda item: "." in item[0]):
            section, dot, last = name.lstrip("-").rpartition(".")
            if value is False:
                named[f"{section}{dot}no_{last}"] = True
            else:
                named[section + dot + last] = "None" if value is None else value
        # Recompute is a subcommand, and only its own options may follow it.
        own = {name: named.pop(name) for name in [*named] if self.key(name).startswith(_RECOMPUTE)}
        return [*flags(named), f"activation-checkpoint:{recompute}", *flags(own)], {}

    def command(self, role: Role) -> Command:
        command = super().command(role)
        ours = command.argv[: len(command.argv) - len(role.args)]
        at = max(n for n, word in enumerate(ours) if word.startswith("activation-checkpoint:"))
        return replace(command, argv=(*ours[:at], *role.args, *ours[at:]))


ENGINE = Torchtitan()

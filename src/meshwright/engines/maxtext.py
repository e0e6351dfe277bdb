"""MaxText: `key=value` overrides, with each degree split within and across nodes."""

from dataclasses import replace
from math import gcd
from pathlib import Path

import numpy as np

from meshwright.base.launch import late
from meshwright.engines import limits
from meshwright.engines.constants import known_router, unknown_constants, yarn_mscale
from meshwright.engines.exporter import Draft, Exporter
from meshwright.engines.interface import Command, Role, SettingError
from meshwright.engines.planned import Planned, checked
from meshwright.engines.spelling import Values, yaml_assignments
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.layout import Ints, Layout, Layouts, Mask
from meshwright.spec.model import Model
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

DECODER_BLOCKS = {
    "llama": "llama2",
    "mistral": "mistral",
    "mixtral": "mixtral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_moe",
    "deepseek_v2": "deepseek",
    "deepseek_v3": "deepseek",
    "gpt2": "gpt3",
}
# MaxText itself joins one process a node. It takes a mask's physical ids for JAX's own, and on CPUs
# a fixed port. It leaves alone a JAX that has been joined already, as this does before running it.
_JOIN = (
    "import os, runpy, sys, jax; jax.distributed.initialize("
    'num_processes=int(os.environ["WORLD_SIZE"]), process_id=int(os.environ["RANK"]), '
    "initialization_timeout=int(sys.argv[1])); del sys.argv[:2]; "
)
_RUN_MODULE = 'runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)'
_RUN_SCRIPT = (
    "sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0])); "
    'runpy.run_path(sys.argv[0], run_name="__main__")'
)
_REMAT = {"none": "none", "selective": "minimal_with_context", "full": "full"}


def _at_once(call: Call, x: Layout | Layouts) -> Ints:
    """Return the sequences in one pass of all devices, which for a pipeline is the whole step."""
    return np.where(x.pp > 1, call.global_batch // call.minibatches, x.dp * x.micro_batch)


def _share_is_exact(call: Call, _: Cluster, x: Layouts) -> Mask:
    """MaxText multiplies a float back, and must get the batch and a whole number of tokens."""
    share = _at_once(call, x) / x.gpus
    exact: Mask = (share * x.gpus >= _at_once(call, x)) & (share * call.seq_len % 1 == 0)
    return exact


_RULES = (
    Rule(
        _share_is_exact,
        lambda call, _, x: (
            f"maxtext's batch per device, {_at_once(call, x)}/{x.gpus} sequences of "
            f"{call.seq_len} tokens, does not come to whole tokens in floating point"
        ),
    ),
    limits.only("maxtext", "zero", 0, 1, 3),
    limits.EQUAL_NODES,
    limits.TP_DIVIDES_KV_HEADS,
    limits.tp_divides(
        "the MLP's width and the vocabulary",
        lambda call: [*limits.mlp_widths(call), call.model.expert_ffn, call.model.vocab],
    ),
    Rule(
        lambda _, __, x: x.dp % x.ep == 0,
        lambda _, __, x: f"maxtext takes ep {x.ep} out of dp {x.dp}, which it does not divide",
    ),
    Rule(
        lambda call, _, x: call.model.hidden % (x.cp * np.where(x.zero == 3, x.dp, x.ep)) == 0,
        lambda call, _, x: (
            f"maxtext shards the hidden size {call.model.hidden} over "
            f"{x.cp * (x.dp if x.zero == 3 else x.ep)} GPUs, which do not divide it"
        ),
    ),
    *limits.when(
        lambda _, x: x.pp > 1,
        limits.EVEN_STAGES,
        limits.WHOLE_ROUNDS,
        # Its pipeline holds every micro-batch at once, unless it keeps only their inputs.
        limits.recomputes("maxtext's pipeline", "full"),
        Rule(
            lambda call, _, __: not call.model.dense_layers,
            lambda _, __, ___: "maxtext keeps a model's dense first layers out of its pipeline",
        ),
    ),
)


def _mesh(layout: Layout, within: int) -> Values:
    """Give the `within` devices of a slice to the axes that talk most, and the rest to DCN."""
    replicas = layout.dp // layout.ep
    degrees = {
        "tensor": layout.tp,
        "context": layout.cp,
        "expert": layout.ep,
        "fsdp": replicas if layout.zero == 3 else 1,
        "data": 1 if layout.zero == 3 else replicas,
        "pipeline": layout.pp,
    }
    ici, dcn = {}, {}
    for axis, degree in degrees.items():
        inside = gcd(degree, within)
        within //= inside
        ici[f"ici_{axis}_parallelism"], dcn[f"dcn_{axis}_parallelism"] = inside, degree // inside
    return ici | dcn


def _batch(call: Call, layout: Layout) -> Values:
    passes = limits.passes(call, layout)
    batch: Values = {
        "per_device_batch_size": int(_at_once(call, layout)) / layout.gpus,
        "gradient_accumulation_steps": 1 if layout.pp > 1 else passes,
        "max_target_length": call.seq_len,
    }
    if layout.pp > 1:
        batch |= {
            "num_pipeline_microbatches": passes,
            "num_pipeline_repeats": layout.vpp,
            "num_layers_per_pipeline_stage": call.model.layers // (layout.pp * layout.vpp),
            "set_remat_policy_on_layers_per_stage": True,
        }
    return batch


def _shape(model: Model) -> Values:
    shape: Values = {
        "base_num_decoder_layers": model.layers,
        "base_emb_dim": model.hidden,
        "base_mlp_dim": model.ffn if model.moe_layers < model.layers else model.expert_ffn,
        "base_num_query_heads": model.heads,
        "base_num_kv_heads": model.kv_heads,
        "head_dim": model.v_dim,
        "vocab_size": model.vocab,
        "logits_via_embedding": model.tied_embeddings,
    }
    if model.experts:
        shape |= {
            "num_experts": model.experts,
            "num_experts_per_tok": model.top_k,
            "base_moe_mlp_dim": model.expert_ffn,
            "shared_experts": model.shared_experts,
            "first_num_dense_layers": model.dense_layers,
        }
    if model.mla_kv_rank:
        shape |= {
            "attention_type": "mla",
            "q_lora_rank": model.mla_q_rank,
            "kv_lora_rank": model.mla_kv_rank,
            "qk_nope_head_dim": model.mla_nope_dim,
            "qk_rope_head_dim": model.mla_rope_dim,
            "v_head_dim": model.mla_v_dim,
        }
    return shape


def _architecture(call: Call) -> Values:
    model = call.model
    values: Values = {
        "decoder_block": DECODER_BLOCKS[model.family],
        "mlp_activations": ["silu", "linear"] if model.gated else ["gelu"],
        "normalize_embedding_logits": False,
        "enable_dropout": False,
    }
    router = known_router(model)
    where_true = {
        "normalization_layer_epsilon": model.norm_eps,
        "rope_max_timescale": int(model.rope_theta),
        "use_qk_norm": bool(model.architecture.qk_norm),
        "attention_bias": model.family == "qwen2" or model.attention_bias,
        "norm_topk_prob": model.family == "qwen3_moe",
        "routed_scaling_factor": router and router.scale,
    }
    values |= {name: value for name, value in where_true.items() if value}
    if model.family == "gpt2":
        values |= {"trainable_position_size": max(call.seq_len, model.positions), "fused_qkv": True}
    if model.family == "deepseek_v3":
        # MaxText chooses this family's routing by the model's name.
        values |= {"model_name": "deepseek3-671b", "override_model_config": True}
        values |= {"routed_score_func": "sigmoid", "routed_bias": True}
    if model.mla_kv_rank and model.rope_scaling:
        values |= {"rope_type": "yarn", "rope_factor": int(model.rope_scaling)}
        values["mscale"] = yarn_mscale(model)
    elif model.rope_scaling == 8 and model.family == "llama":
        values["rope_type"] = "llama3.1"
    return values


def _kernels(call: Call, vendor: str) -> Values:
    values: Values = {}
    if call.dtype == "fp8":
        # The kinds with delayed scaling cannot accumulate gradients.
        values["quantization"] = "te_fp8_currentscaling"
    if call.model.experts:
        # Megablox exists for TPUs only, and XLA has no ragged all-to-all on CPUs.
        values |= {"megablox": False, "sparse_matmul": vendor != "cpu"}
    return values


def _in_place_of_a_config(vendor: str, folder: Path) -> Values:
    """Return what a file of the user's would say, where MaxText's base.yml assumes a Cloud TPU."""
    values: Values = {
        "run_name": "train",
        "base_output_directory": str(folder.absolute()),
        "enable_goodput_recording": False,
        "monitor_goodput": False,
    }
    if vendor == "cpu":
        return values | {"attention": "dot_product"}
    # Transformer Engine's attention needs a bound on the documents in a packed sequence.
    return values | {"attention": "cudnn_flash_te", "max_segments_per_seq": 32}


def _joined(argv: tuple[str, ...], role: Role) -> tuple[str, ...]:
    """Return a Python command that first joins the role's other processes."""
    python, *words = argv
    words = words[words[0] == "-u" :]  # Ranks are unbuffered anyway.
    module = words[0] == "-m"
    if not Path(python).name.startswith("python") or not (module or words[0].endswith(".py")):
        raise SettingError(
            ("run",),
            "with `per: gpu`, JAX is joined inside the program, so that must be Python",
            remedy="Write [python3, SCRIPT.py, ...] or [python3, -m, MODULE, ...].",
        )
    timeout_s = role.settings.get("jax_distributed_initialization_timeout", 300)
    code = _JOIN + (_RUN_MODULE if module else _RUN_SCRIPT)
    return (python, "-c", code, str(timeout_s), *words[module:])


class MaxText(Exporter):
    name = "maxtext"
    version = "0.2.7"
    flows = ("train",)
    dtypes = ("bf16", "fp8", "fp32")
    per = "node"

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        call = flow.calls[0]
        limits.check_family(self.name, call.model, DECODER_BLOCKS)
        if call.model.window_layers and call.seq_len > call.model.window:
            raise limits.cannot(self.name, f"describe {call.model.name}'s sliding attention")
        return Space(rules=_RULES)

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "-m", "maxtext.trainers.pre_train.train")

    def draft(self, planned: Planned, given: Values, folder: Path) -> Draft:
        call = planned.flow.calls[0]
        layout = planned.layout(call)
        vendor = planned.cluster.device.vendor
        nodes, each = planned.nodes(layout.gpus)
        fixed = {
            "hardware": "cpu" if vendor == "cpu" else "gpu",
            # A slice is a node of GPUs, while CPU processes all form one.
            **_mesh(layout, layout.gpus if vendor == "cpu" else each),
            "shard_optimizer_over_data": layout.zero == 1,
            **_batch(call, layout),
            "remat_policy": _REMAT[layout.recompute],
            "dtype": "float32" if call.dtype == "fp32" else "bfloat16",
            "optimizer_memory_host_offload": call.offload,
            **_shape(call.model),
        }
        draft = Draft(fixed, _kernels(call, vendor))
        draft.defaults["skip_jax_distributed_system"] = nodes == 1
        if given.keys() & {"model_name", "config"}:
            # Else MaxText refuses our shape wherever its own model file states one too.
            draft.fixed["override_model_config"] = True
        if "model_name" not in given:
            draft.defaults |= _architecture(call)
            draft.notes += unknown_constants(call.model, "rope_type" in draft.defaults)
        if "config" not in given:
            draft.defaults |= _in_place_of_a_config(vendor, folder)
            draft.needs.append(("steps",))
            if "dataset_type" not in given:
                draft.notes.append("MaxText trains on synthetic data unless dataset_type is set.")
        if vendor == "cpu":
            draft.env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(each)}
        return draft

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        return yaml_assignments(values), {}

    def command(self, role: Role) -> Command:
        per_gpu = role.per == "gpu"
        command = super().command(replace(role, per=None) if per_gpu else role)
        planned = checked(self, role.plan)
        on_cpus = planned.cluster.device.vendor == "cpu"
        if per_gpu:
            env = {**command.env, "JAX_NUM_CPU_DEVICES": "1"} if on_cpus else command.env
            return replace(command, argv=_joined(command.argv, role), per="gpu", env=env)
        if planned.nodes(planned.gpus)[0] == 1:
            return command
        if not role.run:
            return replace(command, argv=_joined(command.argv, role))
        if not on_cpus:
            aliases = {"JAX_COORDINATOR_IP": "MASTER_ADDR", "JAX_COORDINATOR_PORT": "MASTER_PORT"}
            return replace(command, aliases=aliases)
        # On CPUs it reads a bare host from the variable in which JAX expects HOST:PORT.
        return replace(
            command,
            argv=("env", f"JAX_COORDINATOR_ADDRESS={late('MASTER_ADDR')}", *command.argv),
            env={**command.env, "JOB_INDEX": "0"},
            aliases={
                "JOB_COMPLETION_INDEX": "NODE_RANK",
                "PROCESSES_IN_JOB": "NNODES",
                "JAX_PROCESS_COUNT": "NNODES",
            },
        )


ENGINE = MaxText()

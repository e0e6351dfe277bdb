"""torchtitan: flags over one of its config functions. Later releases dropped these flags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from meshwright.engines.exporter import Exporter
from meshwright.engines.external.torchtitan_configs import same_shape, shipped_config
from meshwright.engines.interface import Command, Role
from meshwright.engines.shared import rules, table
from meshwright.engines.shared.syntax import Values, flags
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, required
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

LOSS_CHUNKS = 8
_DTYPES = {"bf16": "bfloat16", "fp8": "bfloat16", "fp32": "float32"}
_SCHEDULES = {False: "1F1B", True: "Interleaved1F1B"}
_RECOMPUTE = "activation_checkpoint"
SUBCOMMAND = "activation-checkpoint:"
REPLICATE = "parallelism.data_parallel_replicate_degree"
SHARD = "parallelism.data_parallel_shard_degree"
LOCAL_BATCH = "training.local_batch_size"
ASYNC_TP = "compile.enable_async_tensor_parallel"
_NO_GRAPHS = "training.disable_cuda_graphs"
_ADAM = {"fp32": "fused", "bf16": "fused_opt_states_bf16"}
_RULES = (
    rules.only("torchtitan", "zero", 0, 2, 3),
    rules.TP_DIVIDES_KV_HEADS,
    rules.TP_DIVIDES_MLP,
    rules.SEQUENCE_DIVIDES,
    Rule(
        lambda call, _, x: (x.pp == 1) | (not call.model.tied_embeddings),
        lambda _, __, x: f"torchtitan cannot tie embeddings across pp {x.pp} stages",
    ),
    Rule(
        lambda call, _, x: (x.pp <= call.model.layers) & (rules.micro_batches(call, x) >= x.pp),
        lambda call, _, x: (
            f"pp {x.pp} needs as many layers and micro-batches, "
            f"not {call.model.layers} and {rules.micro_batches(call, x)}"
        ),
    ),
    *rules.when(lambda _, x: x.vpp > 1, rules.EVEN_STAGES, rules.PP_DIVIDES_MICRO_BATCHES),
    Rule(
        lambda _, __, x: (x.ep == 1) | ((x.zero > 0) & (x.ep % x.tp == 0)),
        lambda _, __, x: f"torchtitan's ep {x.ep} needs zero 2 or 3, and a multiple of tp {x.tp}",
    ),
    *rules.when(
        lambda _, x: x.fsdp_group > 0,
        Rule(
            lambda _, __, x: (
                (x.fsdp_group % x.cp == 0) & (x.cp < x.fsdp_group) & (x.fsdp_group < x.dp * x.cp)
            ),
            lambda _, __, x: (
                f"torchtitan's fsdp_group {x.fsdp_group} must be a multiple of cp {x.cp}, above "
                f"it and below dp x cp = {x.dp * x.cp}"
            ),
        ),
        Rule(
            lambda _, __, x: (x.fsdp_group * x.tp) % x.ep == 0,
            lambda _, __, x: f"ep {x.ep} does not divide fsdp_group {x.fsdp_group} x tp {x.tp}",
        ),
    ),
    Rule(
        lambda call, _, x: (call.seq_len % (LOSS_CHUNKS * x.cp) == 0) | (not call.fused_loss),
        lambda call, _, x: (
            f"torchtitan's fused loss needs a multiple of {LOSS_CHUNKS} x cp {x.cp} tokens, not "
            f"{call.seq_len}"
        ),
    ),
    # Its gpt-oss models use variable-length attention, which has no context parallelism.
    *rules.when(
        lambda call, _: call.model.family == "gpt_oss",
        rules.only("for gpt-oss, torchtitan", "cp", 1),
    ),
)


def _config(c: PlannedCall) -> tuple[str, ...]:
    """Return the module and config function that build the model, unless the user names one."""
    config = None if "config" in c.given else shipped_config(c.call)
    return (config.module, config.name) if config else ()


def _config_note(c: PlannedCall) -> str:
    precision = " in fp8" if c.call.dtype == "fp8" else ""
    note = f"The config function must build {c.model.name}{precision}"
    note += ", and step with DistMuon." if c.call.optimizer == "muon" else "."
    for config in same_shape(c.model)[:1]:
        if not shipped_config(c.call):
            note += f" {config.name} has its shape, but {config.objection(c.call)}."
    return note


def _shard_degree(c: PlannedCall) -> int:
    """Return the data-parallel ranks that share one copy. FSDP shards over cp besides."""
    x = c.layout
    return (x.fsdp_group // x.cp or x.dp) if x.zero else 1


def _read_group(c: PlannedCall) -> int | None:
    replicate, shard = c.setting(REPLICATE), c.setting(SHARD)
    if replicate == 1 or shard == 1:
        return 0
    return shard * c.layout.cp if replicate and shard and shard > 1 else None


def _read_dp(c: PlannedCall) -> int | None:
    replicate, shard = c.setting(REPLICATE), c.setting(SHARD)
    return None if shard == -1 else int(replicate * shard)


def _read_zero(c: PlannedCall) -> int | set[int] | None:
    if c.setting(SHARD) == 1:
        return 0 if c.layout.dp > 1 else None
    if c.given.get("parallelism.fsdp_reshard_after_forward", "default") != "default":
        return {2, 3}
    # By default it frees the gathered weights after a forward pass, except in a pipeline.
    by_default = c.setting("parallelism.fsdp_reshard_after_forward") == "default"
    return (2 if c.pipelined else 3) if by_default else None


def _read_fp8(c: PlannedCall) -> str | None:
    named = (config for config in same_shape(c.model) if config.name == c.setting("config"))
    return "fp8" if any(config.fp8 for config in named) else None


def _read_vpp(c: PlannedCall) -> int | None:
    if not c.pipelined:
        return None
    if layers := c.setting("parallelism.pipeline_parallel_layers_per_stage"):
        return max(c.model.layers // (c.layout.pp * int(layers)), 1)
    return 2 if c.setting("parallelism.pipeline_parallel_schedule") == _SCHEDULES[True] else 1


def _saves_in_the_run(c: PlannedCall) -> bool:
    """Say whether we choose where checkpoints go, which keeps one run from resuming another's."""
    chosen = c.given.keys() & {"config", "dump_folder", "checkpoint.enable"}
    return c.folder != Path() and not chosen


def _layers_per_stage(c: PlannedCall) -> int | None:
    return c.layers_per_chunk if c.layout.vpp > 1 else None


def _narrow_moments(c: PlannedCall) -> bool:
    return c.call.optimizer_dtype != "fp32"


def _cannot_capture(c: PlannedCall) -> bool:
    return c.layout.pp > 1 or c.layout.ep > 1 or c.call.offload


def _check_options(call: Call) -> None:
    if call.optimizer == "adamw_8bit":
        raise rules.cannot("torchtitan", "step with adamw_8bit", "Try optimizer_dtype bf16.")
    if call.optimizer == "muon" and (call.offload or call.optimizer_dtype != "fp32"):
        raise rules.cannot("torchtitan", "offload Muon or narrow its state", "Leave one out.")
    if call.packing is False or call.mean_seq_len:
        remedy = "It packs documents into whole sequences; leave out packing and mean_seq_len."
        raise rules.cannot("torchtitan", "train on sequences shorter than seq_len", remedy)
    if call.tp_overlap and call.compile is False:
        raise rules.cannot("torchtitan", "overlap tp without compiling", "Leave one option out.")


_TABLE = (
    *table.under(
        "parallelism",
        fixed("data_parallel_replicate_degree", lambda c: c.layout.dp // _shard_degree(c)),
        fixed("data_parallel_shard_degree", _shard_degree),
        maps("fsdp_reshard_after_forward", "layout.zero", {0: "never", 2: "never", 3: "always"}),
        maps("tensor_parallel_degree", "layout.tp"),
        maps("context_parallel_degree", "layout.cp"),
        maps("expert_parallel_degree", "layout.ep"),
        maps("pipeline_parallel_degree", "layout.pp"),
        *table.where(
            "pipelined",
            fixed("pipeline_parallel_schedule", lambda c: _SCHEDULES[c.layout.vpp > 1]),
            fixed("pipeline_parallel_layers_per_stage", _layers_per_stage),
            fixed("pipeline_parallel_first_stage_less_layers", 0),
            fixed("pipeline_parallel_last_stage_less_layers", 0),
            maps("pipeline_parallel_microbatch_size", "layout.micro_batch"),
        ),
    ),
    table.reads("layout.fsdp_group", _read_group),
    table.reads("layout.dp", _read_dp),
    table.reads("layout.zero", _read_zero),
    table.reads("layout.vpp", _read_vpp),
    table.reads("call.dtype", _read_fp8),
    # A pipeline cuts the local batch into micro-batches; without one, it is the micro-batch.
    maps(LOCAL_BATCH, "micro_batches", times="layout.micro_batch", when="pipelined"),
    maps(LOCAL_BATCH, "layout.micro_batch", when="not pipelined"),
    maps("training.global_batch_size", "step_batch"),
    maps("training.seq_len", "call.seq_len"),
    maps("training.mixed_precision_param", "call.dtype", _DTYPES),
    maps("training.enable_cpu_offload", "call.offload"),
    maps("recompute", "layout.recompute"),
    maps("optimizer.implementation", "call.optimizer_dtype", _ADAM, when=_narrow_moments),
    maps("compile.enable", "call.compile", {True: True, False: False, None: True}),
    default("compile.components", "model,loss", when=lambda c: c.call.compile is not False),
    maps(ASYNC_TP, "call.tp_overlap", table.OFF_UNLESS_ASKED, when=lambda c: c.layout.tp > 1),
    fixed(ASYNC_TP, False, when=lambda c: c.layout.tp == 1),
    # A config function whose loss is not chunked has no such flag.
    maps(
        "loss.num_chunks",
        "call.fused_loss",
        {True: LOSS_CHUNKS, False: 1},
        when=lambda c: c.call.fused_loss or (c.call.fused_loss is False and _config(c)),
    ),
    fixed(_NO_GRAPHS, True, when=_cannot_capture),
    # A CUDA graph holds on to the gradients and a pool of its own, which no estimate counts.
    default(_NO_GRAPHS, True, when=lambda c: not _cannot_capture(c)),
    default("checkpoint.enable", True),
    default(
        "checkpoint.folder",
        lambda c: str(c.folder.absolute() / "checkpoints"),
        when=_saves_in_the_run,
    ),
    default("module", lambda c: _config(c)[0], when=_config),
    default("config", lambda c: _config(c)[1], when=_config),
    required("module"),
    required("config"),
    table.note(_config_note, when=lambda c: not _config(c)),
)


class Torchtitan(Exporter):
    name = dialect = framework = "torchtitan"
    version = "0.3"
    flows = ("train",)
    usual_program = "-m torchtitan.train"
    table = _TABLE
    layout_rules = _RULES
    families = ("llama", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "gpt_oss")
    hybrid_sharding = True
    # Its offload always takes the weights, and it always packs.
    script_options = ("optimizer", "offload_parameters", "packing")
    auto_values = (-1,)
    # A config function may replace any of these.
    engine_defaults: ClassVar = {
        REPLICATE: 1,
        SHARD: -1,
        "parallelism.fsdp_reshard_after_forward": "default",
        "parallelism.pipeline_parallel_microbatch_size": 1,
        LOCAL_BATCH: 8,
        "training.seq_len": 2048,
        "training.mixed_precision_param": "bfloat16",
        "recompute": "selective",
    }

    def free(self, job: Job) -> Mapping[str, Any]:
        return {"compile": True, "fused_loss": (job.batch.seq_len or 0) % LOSS_CHUNKS == 0}

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        _check_options(flow.calls[0])
        return super().narrow(flow, cluster)

    def key(self, name: str) -> str:
        return name.lstrip("-").replace("-", "_").replace(".no_", ".")

    def stated(self, words: Sequence[str]) -> Values:
        named = super().stated([word for word in words if not word.startswith(SUBCOMMAND)])
        off = (word for word in words if word.startswith("--") and ".no_" in word.replace("-", "_"))
        return named | {self.key(word): False for word in off}

    def parse(self, args: Sequence[str], files: Mapping[str, str]) -> Values:
        chosen = [word.removeprefix(SUBCOMMAND) for word in args if word.startswith(SUBCOMMAND)]
        return self.stated(args) | ({"recompute": chosen[-1]} if chosen else {})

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
        options = {key: named.pop(key) for key in [*named] if self.key(key).startswith(_RECOMPUTE)}
        return [*flags(named), SUBCOMMAND + recompute, *flags(options)], {}

    def command(self, role: Role) -> Command:
        command = super().command(role)
        # The user's arguments go before the subcommand, which would take them for its own.
        ours = command.argv[: len(command.argv) - len(role.args)]
        at = max(n for n, word in enumerate(ours) if word.startswith(SUBCOMMAND))
        return replace(command, argv=(*ours[:at], *role.args, *ours[at:]))


ENGINE = Torchtitan()

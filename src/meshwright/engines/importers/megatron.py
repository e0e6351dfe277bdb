"""Users' jobs for Megatron-LM, its earlier releases, and forks such as Megatron-DeepSpeed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.megatron_model import SHAPE_SETTINGS, model_from_flags
from meshwright.engines.importers.sheet import SettingSheet, is_bare_switch
from meshwright.engines.shared.megatron_stages import ENDS_COUNT, VPP
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.model import Model

_PP = "pipeline-model-parallel-size"
_UNEVEN = re.compile(
    r"(pipeline|pp).*-(num-layers|layout|blocks|partition)|layer-list|standalone-embedding-stage"
    r"|hybrid-layer-pattern|noop-layers|^deepspeed$"
)
"""The flags with which Megatron and its forks allow stages of different depths."""
_SHARDED_BY_STRATEGY = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_DEEPSPEED_ZERO = "deepspeed-config-zero-optimization"
_TORCH_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
_NOT_DECODERS = r"pretrain_(t5|retro|vision|ict)"


class MegatronImporter(Importer):
    def gather(self, sheet: SettingSheet) -> None:
        if sheet.entry.runs(_NOT_DECODERS):
            message = f"{sheet.entry.program} trains a kind of model that cannot be estimated"
            raise sheet.entry.error(message, "Megatron's flags are read as a decoder's.")
        load_flags(sheet)
        if sheet.get("perform-rl-step"):
            raise sheet.error("perform-rl-step", "Megatron's own RL loop cannot be estimated")
        if config := sheet.named_config("deepspeed-config"):
            sheet.load_config(config, "deepspeed-config.")
        # A log gives types and switches as Python prints them.
        for name, value in list(sheet.values.items()):
            if isinstance(value, str) and value in _TORCH_DTYPES:
                sheet.put(name, _TORCH_DTYPES[value], name)
        if sheet.get("deepspeed") is False:
            sheet.drop("deepspeed")

    def model(self, sheet: SettingSheet, role: str) -> Model | None:
        return model_from_flags(sheet) if role == "actor" else None

    def model_sources(self, sheet: SettingSheet) -> Sequence[str]:
        return SHAPE_SETTINGS

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        sheet.rename("tensor-model-parallel-size", "model-parallel-size")
        sheet.rename("context-parallel-size", "ds-sequence-parallel-size")
        sheet.rename("expert-model-parallel-size", "moe-expert-parallel-size")
        sheet.rename("micro-batch-size", "batch-size")
        sheet.rename("seq-length", "encoder-seq-length")
        if "decoder-seq-length" in sheet:  # `--seq-length` is then that of an image's encoder.
            sheet.derive("seq-length", lambda length: length, "decoder-seq-length")
            sheet.assumed["encoder"] = "The estimate is of the language model, without its encoder."
        if sheet.get("no-pipeline-parallel"):
            sheet.drop(_PP)
        if not job.model.experts:
            sheet.drop("expert-model-parallel-size")
        translate_trainer(sheet, job.model)
        _translate_precision(sheet)
        _translate_sharding(sheet)
        _translate_batch(sheet)
        _state_defaults(sheet, job.model)

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        layers = job.model.layers + sum(bool(sheet.get(name)) for name in ENDS_COUNT)
        pp = job.pins["train"].pp or 1
        uneven = (sheet.get(name) for name in sheet.sources if _UNEVEN.search(name))
        if layers % pp and not any(uneven):
            message = f"pp {pp} does not divide the {layers} layers"
            remedy = "Give the last stage fewer with --decoder-last-pipeline-num-layers."
            sheet.faults.append(sheet.error(_PP, message, remedy))
        if sheet.get("bf16") and sheet.get("fp16"):
            sheet.faults.append(sheet.error("fp16", "it has both --fp16 and --bf16", "Keep one."))
        pins = {name: pin for name, pin in job.pins.items() if name != "*"}
        return replace(job, pins=pins)

    def switches(self, sheet: SettingSheet, job: Job) -> dict[str, int]:
        tp = job.pins["train"].tp or 1
        switches = {"sequence_parallel": int(bool(sheet.get("sequence-parallel")))}
        if job.model.experts and "deepspeed" not in sheet:
            switches["etp"] = sheet.count("expert-tensor-parallel-size", "--etp N", tp)
        asks_for_flash = any(v is True for n, v in sheet.values.items() if "flash-attn" in n)
        has_own_kernels = "deepspeed" in sheet or sheet.get("transformer-impl") == "local"
        unfused = re.search("unfused|local", sheet.text("attention-backend"))
        if unfused or (has_own_kernels and not asks_for_flash):
            switches["flash_attention"] = 0
        return switches

    def framework(self, sheet: SettingSheet, flow: Flow) -> str:
        return "megatron-deepspeed" if "deepspeed" in sheet else super().framework(sheet, flow)


def load_flags(sheet: SettingSheet) -> None:
    """Load Megatron's flags. Its switches take no value, whatever unknown word follows them."""
    sheet.load_arguments()
    for name, source in list(sheet.unknown.items()):
        if is_bare_switch(source.setting):
            sheet.put(name, True, name)


def translate_trainer(sheet: SettingSheet, model: Model) -> None:
    """Restate the other flags for recomputation and for virtual stages, which slime also takes."""
    granularity = "recompute-granularity"
    for name in ("checkpoint-activations", "activations-checkpoint-method"):
        sheet.derive(granularity, lambda on: "full" if on else None, name)
    sheet.derive(granularity, lambda on: "selective" if on else None, "recompute-activations")
    if sheet.get(granularity) != "full" and granularity not in sheet.unknown:
        sheet.drop("recompute-method", "recompute-num-layers")

    def chunks(per_chunk: int, pp: int | None, *ends: bool | None) -> int:
        layers = model.layers + sum(map(bool, ends))
        return max(layers // ((pp or 1) * per_chunk), 1)

    sheet.rename(VPP, "virtual-pipeline-model-parallel-size")
    if "num-layers-per-virtual-pipeline-stage" in sheet:
        sheet.derive(VPP, chunks, "num-layers-per-virtual-pipeline-stage", _PP, *ENDS_COUNT)
    sheet.state("layout.vpp", lambda vpp: vpp, VPP)


def _translate_precision(sheet: SettingSheet) -> None:
    def dtype(fp16: Any, bf16: Any, *fp8: Any) -> str:
        return "fp8" if any(fp8) else "fp16" if fp16 else "bf16" if bf16 else "fp32"

    sheet.state("call.dtype", dtype, "fp16", "bf16", "fp8-format", "fp8", "fp8-hybrid", "fp8-e4m3")
    if sheet.fact("call.dtype") == "fp8":
        sheet.state("call.fp8_recipe", lambda recipe: recipe or "delayed", "fp8-recipe")
    else:
        sheet.drop("fp8-recipe")
    if sheet.get("fp4-format") or sheet.get("fp4"):
        sheet.ignore(sheet.first("fp4-format", "fp4"), "is not priced, so the job may be faster.")
    if sheet.get("optimizer", "adam") not in ("adam", "adamw", "muon"):
        sheet.ignore("optimizer", "is priced as Adam, whose state may differ in size.")
    for name in ("exp-avg-dtype", "exp-avg-sq-dtype"):
        sheet.derive(name, lambda moments: "bf16" if moments == "fp16" else None, name)
    if sheet.get("exp-avg-dtype") == "fp8":
        sheet.state("call.optimizer", lambda _: "adamw_8bit", "exp-avg-dtype")


def _translate_sharding(sheet: SettingSheet) -> None:
    if "deepspeed" in sheet:
        stage = sheet.first(f"{_DEEPSPEED_ZERO}-stage", "zero-stage")
        # DeepSpeed's bf16 optimizer shards its state even at stage 0.
        sheet.state("layout.zero", lambda n, bf16: n or int(bool(bf16)), stage, "bf16")
        sheet.used.add("zero-stage")
        offload = f"{_DEEPSPEED_ZERO}-offload-optimizer-device"
        offload = sheet.first(offload, "cpu-optimizer")
        sheet.state("call.offload", lambda device: device in (True, "cpu", "nvme"), offload)
        if "zero-stage" not in sheet and stage not in sheet:
            sheet.assumed["zero"] = "DeepSpeed's config is not here. Give its stage with --zero."
        return
    sheet.rename("use-distributed-optimizer", "overlapped-distributed-optimizer")
    strategy = "data-parallel-sharding-strategy"
    own_fsdp = sheet.first("use-megatron-fsdp", "use-custom-fsdp")
    sheet.state("layout.zero", lambda on: 3 if on else None, "use-torch-fsdp2")
    if sheet.get(own_fsdp):
        sheet.state("layout.zero", lambda _, s: _SHARDED_BY_STRATEGY.get(s, 3), own_fsdp, strategy)


def _translate_batch(sheet: SettingSheet) -> None:
    schedule = "step-batch-size-schedule"
    if "global-batch-size" not in sheet:
        sheet.derive("global-batch-size", _last_batch, schedule)
    for name in ("rampup-batch-size", schedule):
        if sheet.get(name):
            sheet.ignore(name, "makes the early steps smaller; the estimate is for the full batch.")
    for name in ("micro-batch-size", "seq-length"):
        if name not in sheet:
            raise sheet.entry.error(f"Megatron needs --{name}, and the job does not give it")


def _last_batch(schedule: Any) -> int:
    return int(re.findall(r":(\d+)", str(schedule))[-1])


def _state_defaults(sheet: SettingSheet, model: Model) -> None:
    """State Megatron's own defaults for the options that our exports switch on unasked."""
    variables = sheet.entry.command.env if sheet.entry.command else {}
    allocator = [variables.get(f"PYTORCH_{name}ALLOC_CONF") for name in ("CUDA_", "")]
    expandable = any(each and "expandable_segments:True" in str(each.value) for each in allocator)
    sheet.state("call.expandable_segments", lambda: expandable)
    sheet.default("recompute-modules", ["core_attn"])
    rank = sheet.first("lora-r", "lora-rank")
    sheet.state("call.lora_rank", lambda value: value, rank)
    if model.experts:
        names = ("moe-token-dispatcher-type", "moe-flex-dispatcher-backend")
        sheet.state(
            "call.dispatcher",
            lambda kind, backend: (backend or "deepep") if kind == "flex" else "alltoall",
            *names,
        )

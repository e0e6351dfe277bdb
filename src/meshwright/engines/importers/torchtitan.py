"""Users' jobs for torchtitan: TOML files of any release, config functions, and flags on top."""

from math import prod
from typing import Any, ClassVar

from meshwright.engines.external.torchtitan import (
    ASYNC_TP,
    LOCAL_BATCH,
    REPLICATE,
    SHARD,
    SUBCOMMAND,
)
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.model_names import guess_model
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.importers.torchtitan_functions import load_config_function
from meshwright.readers.settings import Setting
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.job import Job
from meshwright.spec.model import Model

_DEGREES = ("tensor", "context", "pipeline", "expert")
_PIPELINE = "parallelism.pipeline_parallel"
OLDER_NAMES = {
    LOCAL_BATCH: ("training.batch_size",),
    SHARD: ("training.data_parallel_shard_degree", "training.data_parallel_degree"),
    REPLICATE: ("training.data_parallel_replicate_degree",),
    "training.seq_len": ("training.max_context_length",),
    "compile.enable": ("training.compile",),
    ASYNC_TP: (
        "parallelism.enable_async_tensor_parallel",
        "experimental.enable_async_tensor_parallel",
    ),
    "parallelism.fsdp_reshard_after_forward": ("training.fsdp_reshard_after_forward",),
    f"{_PIPELINE}_schedule": ("experimental.pipeline_parallel_schedule",),
    "parallelism.num_pp_microbatches": (
        "experimental.pipeline_parallel_microbatches",
        f"{_PIPELINE}_microbatches",
    ),
    **{
        f"parallelism.{name}": (f"training.{name}", f"experimental.{name}")
        for name in (f"{degree}_parallel_degree" for degree in _DEGREES)
    },
}
_EARLY_STEP = "optimizer.early_step_in_backward"
_ONE_STAGE_PER_RANK = ("1f1b", "gpipe")
_FP8_SWITCHES = (
    "float8.enable_float8_linear",
    "training.enable_float8_linear",
    "training.fp8_linear",
)


class TorchtitanImporter(Importer):
    model_settings: ClassVar = {"actor": ("model",)}

    def gather(self, sheet: SettingSheet) -> None:
        entry = sheet.entry
        sheet.load_arguments()
        if "module" in sheet and not entry.config_setting:
            load_config_function(sheet)
        super().gather(sheet)
        for name, sources in list(sheet.sources.items()):
            value = sheet.values.get(name)
            if sources and ".no_" in sources[0].setting.name.replace("-", "_"):
                sheet.put(name, False, name)
            elif SUBCOMMAND in str(value):  # It was taken for a value of the flag before it.
                sheet.put(name, value[0] if isinstance(value, list) else True, name)
        for word in entry.command.arguments if entry.command else ():
            if word.text.startswith(SUBCOMMAND):
                mode = word.text.removeprefix(SUBCOMMAND)
                sheet.load(
                    None, [Setting("activation_checkpoint.mode", mode, word.file, word.line)]
                )

    def model(self, sheet: SettingSheet, role: str) -> Model | None:
        if role != "actor":
            return None
        family, flavor = sheet.first("model.name", "module"), sheet.first("model.flavor", "config")
        flag = "--model MODEL"
        name = f"{sheet.need(family, flag, 'llama3')}-{sheet.need(flavor, flag, 'debugmodel')}"
        # Its Llama 3 has the RoPE of 3.1.
        listed = guess_model(name.replace("llama3-", "llama3.1-").replace("qwen3_5-", "qwen3.5-"))
        if not listed:
            raise sheet.error(
                flavor, f"torchtitan's {name} is not in the catalogue", f"Give {flag}."
            )
        sheet.put("model", listed, flavor, family)
        return resolve_model(listed)

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        for name, older_names in OLDER_NAMES.items():
            sheet.rename(name, *older_names)
        if sheet.get("training.data_parallel_type") == "ddp":
            sheet.derive(REPLICATE, lambda _: job.cluster.gpus, "training.data_parallel_type")
            sheet.put(SHARD, 1)
        sheet.state("call.dtype", _fp8, "model.converters", sheet.first(*_FP8_SWITCHES))
        components = "compile.components"
        sheet.state("call.compile", _compiles_layers, "compile.enable", components)
        # Only config functions have a loss in chunks.
        chunked = "model.flavor" not in sheet or "loss.num_chunks" in sheet
        sheet.state("call.fused_loss", lambda n: n > 1 if n else chunked, "loss.num_chunks")
        sheet.state("call.offload_parameters", bool, "training.enable_cpu_offload")
        _translate_recompute(sheet)
        _translate_tokens(sheet)
        _translate_pipeline(sheet)
        _translate_accumulation(sheet, job)
        if sheet.get(_EARLY_STEP):
            sheet.ignore(_EARLY_STEP, "is not priced, so the job needs less memory.")
        if "lora" in sheet.text("model.converters").lower():
            sheet.ignore("model.converters", "is priced as training every parameter.")
        _state_sharding_group(sheet, job)

    def switches(self, sheet: SettingSheet, job: Job) -> dict[str, int]:
        return {"pure_16_bit": 1} if sheet.get("training.dtype") == "bfloat16" else {}

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        pin = job.pins["train"]
        if pin.zero == 2 and sheet.get("parallelism.fsdp_reshard_after_forward") != "never":
            sheet.reported["zero"] = 3
            sheet.assumed["zero"] = (
                "In a pipeline, FSDP keeps the weights gathered, so it is priced as ZeRO 2."
            )
        return job


def _fp8(converters: Any, switch: Any) -> str | None:
    listed = any(word in str(converters).lower() for word in ("float8", "mx"))
    return "fp8" if listed or switch else None


def _compiles_layers(enabled: Any, components: Any) -> bool:
    return bool(enabled) and "model" in str(components or "model")


def _translate_recompute(sheet: SettingSheet) -> None:
    mode, option = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
    sheet.derive("recompute", lambda m: "selective" if "memory" in m else m, mode)
    if sheet.get(mode) == "selective" and sheet.text(option) == "1":
        sheet.put("recompute", "full", option, mode)
    elif sheet.get(mode) == "selective" and sheet.get(option, "op") != "op":
        sheet.ignore(option, "recomputes some whole layers, and is priced as the `op` policy.")
    elif "memory" in sheet.text(mode):
        sheet.ignore(mode, "is priced as selective recomputation.")


def _translate_tokens(sheet: SettingSheet) -> None:
    """Restate the batch of the releases that count it in tokens."""
    length = "training.seq_len"
    sheet.derive(
        "training.global_batch_size",
        lambda tokens, seq_len: tokens // (seq_len or 2048) if (tokens or -1) > 0 else None,
        *("training.num_tokens_per_train_step", length),
    )
    tokens = "training.num_tokens_per_microbatch_per_dp_rank"
    if tokens not in sheet or sheet.sources.get(LOCAL_BATCH):
        return

    def local_batch(tokens: int, seq_len: int | None, pp: int | None, passes: int | None) -> int:
        return max(tokens // (seq_len or 2048), 1) * ((passes or 1) if (pp or 1) > 1 else 1)

    origins = (tokens, length, f"{_PIPELINE}_degree", "parallelism.num_pp_microbatches")
    sheet.derive(LOCAL_BATCH, local_batch, *origins)
    sheet.default("parallelism.num_pp_microbatches", 1)


def _translate_pipeline(sheet: SettingSheet) -> None:
    if sheet.get(f"{_PIPELINE}_degree", 1) == 1:
        return
    if "parallelism.num_pp_microbatches" in sheet:
        sheet.derive(
            f"{_PIPELINE}_microbatch_size",
            lambda passes, batch: max((batch or 8) // passes, 1),
            *("parallelism.num_pp_microbatches", LOCAL_BATCH),
        )
    schedule = f"{_PIPELINE}_schedule"
    if "zb" in sheet.text(schedule).lower() or "Zero" in sheet.text(schedule):
        sheet.ignore(schedule, "is priced as interleaved 1F1B, whose bubble is larger.")
    sheet.derive(
        schedule,
        lambda s: "1F1B" if s.lower() in _ONE_STAGE_PER_RANK else "Interleaved1F1B",
        schedule,
    )


def _translate_accumulation(sheet: SettingSheet, job: Job) -> None:
    """Restate a step that runs the pipeline several times as one longer run."""
    total = "training.global_batch_size"
    if sheet.get(f"{_PIPELINE}_degree", 1) == 1 or total not in sheet:
        return
    degrees = [f"parallelism.{degree}_parallel_degree" for degree in _DEGREES[:3]]

    def share(local: int | None, batch: int, *sizes: int | None) -> int | None:
        dp = max(job.cluster.gpus // prod(size or 1 for size in sizes), 1)
        runs, rest = divmod(batch, dp * (local or 8))
        return batch // dp if runs > 1 and not rest else None

    before = sheet.get(LOCAL_BATCH)
    sheet.derive(LOCAL_BATCH, share, LOCAL_BATCH, total, *degrees)
    if sheet.get(LOCAL_BATCH) != before:
        sheet.ignore(total, "fills the pipeline several times in a step, and one bubble is priced.")


def _state_sharding_group(sheet: SettingSheet, job: Job) -> None:
    """State the group of hybrid sharding, where -1 leaves it the GPUs that remain."""
    if sheet.get(SHARD, -1) != -1 or sheet.get(REPLICATE, 1) == 1:
        return
    others = [f"parallelism.{degree}_parallel_degree" for degree in ("tensor", "pipeline")]
    sheet.state(
        "layout.fsdp_group",
        lambda *degrees: max(job.cluster.gpus // prod(each or 1 for each in degrees), 1),
        *(REPLICATE, *others),
    )

"""Users' jobs for transformers' Trainer, TRL, axolotl and LLaMA-Factory."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, ClassVar

from meshwright.engines.external.huggingface.family import TrainerFamily, with_generation_traits
from meshwright.engines.importers import accelerate_files
from meshwright.engines.importers.entry import TRL_SETTINGS
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.shared.table import training_call
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job, Pin

_MODELS = (
    "model_name_or_path",
    "base_model",
    "model",
    "model_name",
    "model_path",
    "model_id",
    "pretrained_model_name_or_path",
    "config_name",
)
_LENGTHS = (
    "model_max_length",
    "max_seq_length",
    "block_size",
    "max_length",
    "max_seq_len",
    "seq_length",
    "seq_len",
    "cutoff_len",
    "max_len",
    "sequence_length",
    "max_sequence_length",
    "context_length",
    "per_device_max_tokens",
)
_LORA_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora", "lora", "use_qlora")
_LORA_KINDS = ("train_type", "peft_type", "finetune_type")
_FOUR_BITS = ("load_in_4bit", "q_lora", "use_qlora", "use_4bit_quantization", "use_4bit")
_FOUR_BIT_CHECKPOINT = re.compile(r"(?<![a-z])(gptq(?!.int8)|awq|4.?bit|int4)(?![a-z])")
_TRAINED_BESIDE_LORA = ("lora_modules_to_save", "modules_to_save", "additional_target")
_SAVE_MEMORY = (
    *("load_in_8bit", "use_galore", "use_badam", "use_apollo", "use_unsloth", "use_adam_mini"),
    *("use_llama_pro", "lisa_n_layers", "spectrum_top_fraction"),
)
_ONLY_IN_OLDER_TRL = ("max_seq_length", "evaluation_strategy", "dataset_mixer", "max_prompt_length")
_ACCELERATE_COUNTS = ("accelerate.num_processes", "accelerate.num_machines")
_NO_REFERENCE = ("orpo", "simpo", "cpo")
_SWITCHES = ("bf16", "fp16", "gradient_checkpointing", "packing", "use_vllm", *_LORA_SWITCHES)
_TRUTH_WORDS = dict.fromkeys(("yes", "y", "t"), True) | dict.fromkeys(("no", "n", "f"), False)
_SHORTENED = {
    "per_device_train_batch_size": "per_device_train",
    "gradient_accumulation_steps": "gradient_acc",
}
"""The flags that users shorten, each with the shortest form that is read."""
_ONLY_WITHOUT_REFERENCE = ("simpo_gamma", "gamma_beta_ratio", "cpo_alpha")
_OTHER_METHODS = re.compile(
    r"(?<![a-z])(ppo|kto|rloo|reward|rm|prm|online_dpo|gkd|xpo|nash|bco)(?![a-z])"
)


class TrainerImporter(Importer):
    """Reads `TrainingArguments`, and the names that users' own scripts usually add to them."""

    engine: TrainerFamily
    model_settings: ClassVar = {
        "actor": _MODELS,
        "reference": ("ref_model", "ref_model_name_or_path"),
        "reward": ("reward_model_name_or_path",),
    }

    def gather(self, sheet: SettingSheet) -> None:
        super().gather(sheet)
        _restate_parser_forms(sheet)
        accelerate_files.gather_files(sheet)
        for name, value in list(sheet.values.items()):
            # FSDP's files often have "true" in quotes, which these engines take for a switch.
            if isinstance(value, str) and value.lower() in ("true", "false"):
                sheet.values[name] = value.lower() == "true"

    def gpu_settings(self, sheet: SettingSheet) -> tuple[str, ...]:
        return _ACCELERATE_COUNTS

    def gpus(self, sheet: SettingSheet) -> tuple[int, int] | None:
        total, machines = _ACCELERATE_COUNTS
        if total not in sheet:
            return None
        gpus = sheet.count(total, "--gpus N")
        nodes = sheet.get(machines, 1)
        return gpus, gpus // nodes if isinstance(nodes, int) and nodes > 1 else 0

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        self.translate_own(sheet, job)
        accelerate_files.translate_sharding(sheet, job.cluster)
        self.default_precision(sheet, job)
        sheet.state("call.dtype", lambda on: "fp8" if on else None, "fp8")
        for name in _SAVE_MEMORY:
            if sheet.get(name):
                sheet.ignore(name, "is not priced, so the job may need less memory.")
        optimizer = sheet.first("optim", "optimizer")
        if sheet.get(optimizer) and not re.search("(?i)adam|muon", sheet.text(optimizer)):
            sheet.ignore(optimizer, "is priced as AdamW.")
        # Some forks state the total, and so the number of ranks.
        sheet.state("step_batch", lambda total: total, "global_batch_size")
        if "step_batch" in sheet.facts and "gradient_accumulation_steps" in sheet:
            names = ("global_batch_size", "gradient_accumulation_steps")
            own = sheet.first("per_device_train_batch_size", "micro_batch_size")
            sheet.state("layout.dp", _ranks_for, *names, own)

    def translate_own(self, sheet: SettingSheet, job: Job) -> None:
        """Restate the settings that are not those of `TrainingArguments`."""
        if _OTHER_METHODS.search(method := Path(sheet.entry.program).stem):
            remedy = "SFT, DPO and GRPO can. If it is one of those, give --engine trl and --flow."
            raise sheet.entry.error(f"{method} is a method that cannot be estimated", remedy)
        sheet.state("call.seq_len", _positive, sheet.first(*_LENGTHS))
        source, target = (
            sheet.first(f"max_{part}_length", f"{part}_max_len") for part in ("source", "target")
        )
        if "call.seq_len" not in sheet.facts and source in sheet and target in sheet:
            sheet.state("call.seq_len", lambda *lengths: sum(lengths), source, target)
        sheet.derive("use_lora", lambda whole: False if whole else None, "full_finetune")
        switch, kind = sheet.first(*_LORA_SWITCHES), sheet.first(*_LORA_KINDS)

        def rank(on: Any, kind: Any, rank: Any) -> int:
            if on is None and kind is None:
                return int(rank or 0)
            return int(rank or 8) if on or "lora" in str(kind).lower() else 0

        sheet.state("call.lora_rank", rank, switch, kind, sheet.first("lora_r", "lora_rank"))
        bits = sheet.first("bits", "quant_bits", "quantization_bit")
        sheet.state("call.qlora", lambda on, n: bool(on) or n == 4, sheet.first(*_FOUR_BITS), bits)
        sheet.state("call.packing", bool, sheet.first("packing", "padding_free"))
        if sheet.fact("call.lora_rank") and sheet.values.keys().isdisjoint(("lora_r", "lora_rank")):
            sheet.assumed["lora_rank"] = "The job gives no rank for LoRA, so it is taken as 8."

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        if not job.lora_rank:
            return job
        if sheet.get(whole := sheet.first(*_TRAINED_BESIDE_LORA)):
            sheet.ignore(whole, "trains whole modules, which are priced as frozen.")
        name = self.model_setting(sheet, "actor")
        is_guess = "model" in sheet.assumed
        if is_guess and _FOUR_BIT_CHECKPOINT.search(Path(sheet.text(name)).name.lower()):
            sheet.ignore(name, "is named as a 4-bit checkpoint, and is priced as QLoRA.")
            return replace(job, qlora=True)
        return job

    def default_precision(self, sheet: SettingSheet, job: Job) -> None:
        if sheet.get("bf16") == "auto" or ("bf16" not in sheet and self.engine.prefers_bf16):
            has_bf16 = job.cluster.device.has_bf16
            sheet.put("bf16", has_bf16 and not sheet.get("fp16"), "bf16")
            sheet.put("fp16", not sheet.get("bf16"), "fp16")

    def loads_16_bits(self, sheet: SettingSheet) -> bool:
        """Return whether the model is loaded in 16 bits, in which DDP then also trains it."""
        return sheet.get(sheet.first("dtype", "torch_dtype")) in ("bfloat16", "float16", "auto")

    def switches(self, sheet: SettingSheet, job: Job) -> dict[str, int]:
        name = sheet.first("attn_implementation", "flash_attn", "attn_impl")
        return {"flash_attention": 0} if sheet.get(name) in ("eager", "disabled") else {}

    def framework(self, sheet: SettingSheet, flow: Flow) -> str:
        name = self.engine.training_traits(training_call(flow))
        is_sharded = sheet.fact("layout.zero")
        if name == self.engine.ddp_traits and not is_sharded and self.loads_16_bits(sheet):
            name = "transformers-16-bit"
        return with_generation_traits(name, flow)


def _restate_parser_forms(sheet: SettingSheet) -> None:
    """Restate what HfArgumentParser also takes: `--bf16 yes`, `--no_bf16`, and shortened flags."""
    if not sheet.entry.command:
        return
    for name in _SWITCHES:
        sheet.derive(name, lambda on: False if on is True else None, f"no_{name}")
        if (word := sheet.text(name).lower()) in _TRUTH_WORDS:
            sheet.put(name, _TRUTH_WORDS[word], name)
    for name, shortest in _SHORTENED.items():
        sheet.rename(name, *(name[:end] for end in range(len(shortest), len(name))))


def _positive(value: Any) -> Any:
    return value if value is not None and value > 0 else None


def _ranks_for(total: int, steps: int, micro_batch: int | None) -> int | None:
    ranks, rest = divmod(total, steps * (micro_batch or 1))
    return None if rest else ranks


class TrlImporter(TrainerImporter):
    def gather(self, sheet: SettingSheet) -> None:
        super().gather(sheet)
        is_older = any(name in sheet for name in (*_ONLY_IN_OLDER_TRL, "vllm_device"))
        if sheet.get("use_vllm") and "vllm_mode" not in sheet and is_older:
            sheet.put("vllm_mode", "server", "use_vllm")
            sheet.assumed["colocated"] = (
                "Its settings are those of TRL before 1.0, where vLLM has GPUs of its own unless "
                "`vllm_mode` is colocate."
            )
        if sheet.get("vllm_mode") == "server" or "vllm_server_host" in sheet:
            sheet.put("vllm_server", bool(sheet.get("use_vllm")), "vllm_mode")
            sheet.drop("vllm_mode")

    def server_gpus(self, sheet: SettingSheet) -> int:
        return prod(_server_degrees(sheet) or (1, 1)) if sheet.get("vllm_server") else 0

    def translate_own(self, sheet: SettingSheet, job: Job) -> None:
        self._translate_flow(sheet)
        sheet.rename("max_length", *_LENGTHS)
        sheet.rename("use_liger_kernel", "use_liger")
        sheet.rename("use_peft", *_LORA_SWITCHES)
        sheet.rename("lora_r", "lora_rank")
        sheet.rename("load_in_4bit", *_FOUR_BITS)
        is_older = any(name in sheet for name in _ONLY_IN_OLDER_TRL)
        is_trls = sheet.entry.runs(r"^trl\b") or sheet.entry.has(*TRL_SETTINGS, "dataset_name")
        if is_older or not is_trls:
            sheet.default("gradient_checkpointing", False)
            sheet.state("call.fused_loss", bool, "use_liger_kernel")
        if "vllm_device" in sheet:  # Only releases up to 0.15 have it.
            sheet.default("beta", 0.04)
        if sheet.get("trl.scripts") == "grpo" and "beta" not in sheet:
            sheet.assumed["has_reference"] = (
                "Without `beta` there is no reference, as since TRL 0.18. Earlier releases had one."
            )

    def switches(self, sheet: SettingSheet, job: Job) -> dict[str, int]:
        switches = super().switches(sheet, job)
        if job.flow == "grpo" and not job.fused_loss:  # Its `logits_to_keep` leaves out the prompt.
            switches["scores_responses"] = 1
        return switches

    def _translate_flow(self, sheet: SettingSheet) -> None:
        entry = sheet.entry
        method = entry.words[0] if entry.program == "trl" else Path(entry.program).name.lower()
        flow = next((name for name in ("grpo", "dpo", "sft") if name in method), "")
        is_online_dpo = flow == "dpo" and "online" in method
        if is_online_dpo or (not flow and _OTHER_METHODS.search(method.removesuffix(".py"))):
            raise entry.error(
                f"{method} is a method that cannot be estimated", "SFT, DPO and GRPO can."
            )
        if any(name in method for name in _NO_REFERENCE) or entry.has(*_ONLY_WITHOUT_REFERENCE):
            flow = "dpo"
            sheet.put("precompute_ref_log_probs", True)
        if any(name in sheet for name in ("num_generations", "reward_funcs", "use_vllm")):
            flow = flow or "grpo"
        if not flow and "beta" in sheet:
            flow = "dpo"
            sheet.assumed["flow"] = "The job has a `beta`, so it is taken to be DPO. See --flow."
        if flow:
            sheet.put("trl.scripts", flow)

    def finish(self, sheet: SettingSheet, job: Job) -> Job:
        job = super().finish(sheet, job)
        if not (sheet.get("vllm_server") and job.flow == "grpo"):
            return job
        degrees = _server_degrees(sheet)
        if not degrees:
            sheet.assumed["rollout_gpus"] = "The vLLM server is taken to have one GPU of its own."
        tp, dp = degrees or (1, 1)
        gpus = tp * dp
        pin = Pin(first_gpu=job.cluster.gpus, gpus=gpus, tp=tp, dp=dp)
        pins = {**job.pins, "actor_generate": job.pins["actor_generate"] | pin}
        return replace(job, pins=pins, cluster=replace(job.cluster, gpus=job.cluster.gpus + gpus))


def _server_degrees(sheet: SettingSheet) -> tuple[int, int] | None:
    """Return the tp and dp of the vLLM server, if the job's script starts one."""
    reading = sheet.entry.reading
    commands = reading.commands if reading else ()
    servers = [c for c in commands if "vllm-serve" in (word.text for word in c.positional)]

    def degree(kind: str) -> int:
        found = servers[-1].get(f"--{kind}_parallel_size", f"--{kind}-parallel-size")
        return max(int(found.value), 1) if found and str(found.value).isdecimal() else 1

    return (degree("tensor"), degree("data")) if servers else None


class AxolotlImporter(TrainerImporter):
    starts_ranks = True

    def gather(self, sheet: SettingSheet) -> None:
        super().gather(sheet)
        sheet.rename("accelerate.num_processes", "num_processes")

    def translate_own(self, sheet: SettingSheet, job: Job) -> None:
        if sheet.get("rl") in ("ipo", *_NO_REFERENCE):
            sheet.put("precompute_ref_log_probs", sheet.get("rl") != "ipo", "rl")
            sheet.put("rl", "dpo", "rl")
        for name in ("reward_model", "process_reward_model"):
            if sheet.get(name):
                raise sheet.error(name, "training a reward model cannot be estimated")
        if sheet.get("kd_trainer"):
            raise sheet.error("kd_trainer", "distillation cannot be estimated")
        sheet.derive("fp16", lambda on: on or None, "float16")
        sheet.rename("context_parallel_size", "sequence_parallel_degree")
        sheet.state("layout.ep", lambda size: size, "expert_parallel_size")
        sheet.rename("bf16", "bfloat16")
        if "gradient_accumulation_steps" not in sheet and "batch_size" in sheet:
            sheet.derive(
                "gradient_accumulation_steps",
                lambda total, micro_batch: total // (micro_batch or 1),
                *("batch_size", "micro_batch_size"),
            )
        if isinstance(sheet.get("gradient_checkpointing"), str):  # offload, offload_disk, unsloth
            sheet.put("activation_offloading", True, "gradient_checkpointing")
            sheet.put("gradient_checkpointing", True, "gradient_checkpointing")
        sheet.state("call.offload_activations", bool, "activation_offloading")
        sheet.state("call.compile", lambda on: on is True, "torch_compile")
        sheet.state(
            "call.qlora",
            lambda kind, *four_bits: bool(kind and any(four_bits)),
            *("adapter", "load_in_4bit", "gptq"),
        )
        if any(name.startswith("fsdp_config.") for name in sheet.values):
            sheet.default("fsdp_version", 2)
        mesh = ("dp_shard_size", "dp_replicate_size", "context_parallel_size")
        if sheet.get("expert_parallel_size", 1) != 1 and sheet.get(mesh[0], -1) != -1:
            # Its expert-parallel ranks are not among those of `dp_shard_size`.
            sheet.derive(mesh[0], lambda ranks, ep: ranks * ep, mesh[0], "expert_parallel_size")
        accelerate_files.state_mesh(sheet, *mesh)
        if sheet.get("unfrozen_parameters"):
            sheet.ignore("unfrozen_parameters", "is priced as training every parameter.")


class LlamaFactoryImporter(TrainerImporter):
    starts_ranks = True

    def gpus(self, sheet: SettingSheet) -> tuple[int, int] | None:
        if "ray_num_workers" in sheet:
            return sheet.count("ray_num_workers", "--gpus N"), 0
        command = sheet.entry.command
        if command and not command.processes:
            names = ("NNODES", "NPROC_PER_NODE")
            sheet.load(None, [command.env[name] for name in names if name in command.env])
        if "NPROC_PER_NODE" not in sheet and sheet.get("NNODES", 1) != 1 and command:
            visible = command.gpus_per_node
            if not (visible and visible.value):
                sheet.assumed["gpus_per_node"] = "A node is taken to have 8 GPUs. See --gpus."
            sheet.put("NPROC_PER_NODE", (visible and visible.value) or 8)
        if "NPROC_PER_NODE" not in sheet:
            return super().gpus(sheet)
        each = sheet.count("NPROC_PER_NODE", "--gpus N")
        return each * sheet.count("NNODES", "--gpus N", 1), each

    def gpu_settings(self, sheet: SettingSheet) -> tuple[str, ...]:
        return ("ray_num_workers", "NPROC_PER_NODE", "NNODES", *super().gpu_settings(sheet))

    def translate_own(self, sheet: SettingSheet, job: Job) -> None:
        if sheet.get("do_train") is not True and (sheet.get("do_predict") or "export_dir" in sheet):
            raise sheet.entry.error("this job does not train")
        if sheet.get("stage") == "pt":
            sheet.default("packing", True)
            sheet.put("stage", "sft", "stage")
        # The Trainer's own switch turns it on again.
        sheet.derive(
            "disable_gradient_checkpointing",
            lambda on: False if on else None,
            "gradient_checkpointing",
        )
        sheet.derive("bf16", lambda on: on or None, "pure_bf16")
        sheet.derive("neat_packing", lambda on: on or None, "packing")
        sheet.state("layout.cp", lambda size: size, "sequence_parallel_size")
        if sheet.get("use_asft_loss"):
            sheet.ignore("use_asft_loss", "adds a reference, whose pass and memory are not priced.")
        kinds = ("lora", "full", "freeze", "oft")
        sheet.check_word("finetuning_type", kinds, "training every parameter")
        if sheet.get("finetuning_type") in ("freeze", "oft"):
            sheet.ignore("finetuning_type", "is priced as training every parameter.")
        if sheet.get("quantization_bit", 4) != 4:
            sheet.ignore("quantization_bit", "is priced as 16 bits, so the job needs less memory.")
            sheet.drop("quantization_bit")

    def loads_16_bits(self, sheet: SettingSheet) -> bool:
        return bool(sheet.get("pure_bf16"))

"""axolotl: its YAML file, for SFT and DPO."""

from dataclasses import replace
from pathlib import Path

from meshwright.engines.external.huggingface import rows
from meshwright.engines.external.huggingface.family import (
    TrainerFamily,
    has_liger_kernels,
    offloads_with_checkpointing,
    without_reference,
)
from meshwright.engines.interface import Settings
from meshwright.engines.shared import rules, table
from meshwright.engines.shared.rl import REFERENCE
from meshwright.engines.shared.syntax import Values, yaml_document
from meshwright.engines.shared.table import PlannedCall, default, fixed, maps, reads, required
from meshwright.spec.flow import Flow
from meshwright.spec.job import Job
from meshwright.spec.options import Sharding
from meshwright.spec.rules import Rule

FILE = "axolotl.yaml"
_DEFAULTS = rows.TRAINER_DEFAULTS | {"micro_batch_size": 1, "sequence_len": 512}
LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
LIGER_LOSS = "liger_fused_linear_cross_entropy"


def _cuts_cross_entropy(given: Values) -> bool:
    """Return whether the user chose the other fused loss, which axolotl refuses beside Liger's."""
    plugins = str(given.get("plugins", ""))
    return "CutCrossEntropyPlugin" in plugins and given.get("cut_cross_entropy") is not False


def _read_fused_loss(c: PlannedCall) -> bool:
    if _cuts_cross_entropy(c.given):
        # Under tp we count all logits, since only Liger's rule is known to the layouts.
        return c.given.get("tensor_parallel_size") in (None, 1)
    return bool(c.setting(LIGER_LOSS))


def _ddp_note(c: PlannedCall) -> str:
    return (
        f"Under DDP, axolotl keeps the weights and the optimizer's state in {c.call.dtype}. "
        "Pin zero 3 for fp32 master weights."
    )


_LORA = (
    fixed("adapter", None, when="not call.lora_rank"),
    *rows.lora_rank("lora_r", lambda c: c.setting("adapter")),
    *table.where(
        "call.lora_rank",
        maps("adapter", "call.qlora", {False: "lora", True: "qlora"}),
        default("lora_alpha", lambda c: 2 * c.call.lora_rank),
        default("lora_target_linear", True, when=lambda c: not c.given.get("lora_target_modules")),
    ),
    maps("load_in_4bit", "call.qlora", unset_at=False),
)
_FSDP = (
    maps(
        "fsdp_version", "layout.zero", {3: 2}, unset_at=0, when=lambda c: not rows.uses_deepspeed(c)
    ),
    # The list of strategies is for FSDP 1.
    fixed("fsdp", None),
    *rows.FSDP_COMMON,
    maps("fsdp_config.offload_params", "call.offload_parameters", when=rows.uses_fsdp),
    maps("dp_shard_size", "layout.fsdp_group", unset_at=0),
    fixed("dp_replicate_size", rows.replicas),
    maps("tensor_parallel_size", "layout.tp", unset_at=1),
    maps("context_parallel_size", "layout.cp", unset_at=1),
    *table.where(
        lambda c: c.layout.cp > 1,
        default("attn_implementation", "flash_attention_2"),
        table.note("This needs axolotl's extra ring-flash-attn."),
    ),
)
_SFT = table.where(
    rows.is_sft,
    fixed("rl", None),
    # As in TRL, packing fills each row of the batch, and flattening joins the rows.
    maps("sample_packing", "call.packing", when="not call.mean_seq_len"),
    *table.where(
        "call.mean_seq_len",
        fixed("sample_packing", False),
        maps("batch_flattening", "call.packing"),
        default("attn_implementation", "flash_attention_2", when="call.packing"),
    ),
    fixed(LIGER_LOSS, lambda c: bool(c.call.fused_loss) and not _cuts_cross_entropy(c.given)),
    reads("call.fused_loss", _read_fused_loss),
)
_TABLE = (
    rows.flow_from("rl", {None: "sft", "dpo": "dpo"}),
    *table.model_path("base_model"),
    maps("sequence_len", "call.seq_len"),
    *rows.batch("micro_batch_size"),
    fixed("batch_size", None),
    *rows.PRECISION,
    maps("gradient_checkpointing", "layout.recompute", table.CHECKPOINTING),
    # With `true`, it would offload in place of recomputing.
    maps(
        "activation_offloading", "call.offload_activations", {True: "hidden_states", False: False}
    ),
    maps("torch_compile", "call.compile"),
    *rows.optimizer("optimizer"),
    fixed("optimizer", "muon", when=lambda c: c.call.optimizer == "muon"),
    *_LORA,
    *rows.DEEPSPEED,
    *_FSDP,
    *_SFT,
    *table.where(
        rows.is_dpo,
        fixed("rl", "dpo"),
        fixed("precompute_ref_log_probs", lambda c: not c.has(REFERENCE)),
    ),
    *rows.OUTPUT,
    default("auto_resume_from_checkpoints", True),
    required("datasets", "pretraining_dataset"),
    required("learning_rate"),
    table.note(
        _ddp_note,
        when=lambda c: rows.updates_loaded_weights(c) and c.call.dtype != "fp32",
    ),
    table.note(lambda c: f"On one node, `axolotl train {c.folder / FILE}` starts the ranks."),
)

_SPLITS_NEED_FSDP = Rule(
    lambda call, _, x: (x.tp * x.cp == 1) | ((x.zero == 3) & (call.sharding != "deepspeed")),
    lambda _, __, x: f"axolotl is given tp {x.tp} and cp {x.cp} only under FSDP, with zero 3",
)


class Axolotl(TrainerFamily):
    name = "axolotl"
    ddp_traits = "transformers-16-bit"
    version = "0.18"
    flows = ("sft", "dpo")
    usual_program = "-m axolotl.cli.train"
    table = _TABLE
    optimizers = ("adamw", "adamw_8bit", "muon")
    engine_defaults = _DEFAULTS
    prefers_bf16 = True
    fsdp_stages = (0, 3)
    parallel_keys = ("tp", "cp")

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        left_open, given = job.fused_loss is None, self.by_name(settings)
        job = super().prepare(job, settings)
        if given.get("precompute_ref_log_probs"):
            job = without_reference(job)
        if not left_open or job.flow != "sft":
            return job
        # Liger comes with axolotl. It needs a head that tp has not cut.
        pinned = [pin.tp or 1 for pin in job.pins.values()]
        cut = any(tp > 1 for tp in pinned) or given.get("tensor_parallel_size", 1) != 1
        free = has_liger_kernels(job.model, job.cluster) and not job.model.vision
        fused = _cuts_cross_entropy(given) or given.get(LIGER_LOSS, free)
        return replace(job, fused_loss=bool(fused) and not cut)

    def for_fsdp2(self, values: Values) -> Values:
        values = super().for_fsdp2(values)
        # Either the list of strategies or the section switches FSDP on.
        if values.pop("fsdp", None) or any(name.startswith("fsdp_config.") for name in values):
            values["fsdp_version"] = 2
        return values

    def usual_sharding(self, job: Job, zero: int | None) -> Sharding:
        if job.flow == "dpo" and job.qlora and zero:
            return "deepspeed"
        return super().usual_sharding(job, zero)

    def check_options(self, flow: Flow) -> None:
        super().check_options(flow)
        actor = table.training_call(flow)
        if actor.optimizer == "muon" and actor.sharding == "deepspeed":
            raise rules.cannot(self.name, "run Muon under DeepSpeed", "Set sharding to fsdp.")
        if actor.fused_loss and flow.name == "dpo":
            raise rules.cannot(self.name, "fuse the loss in DPO", "Leave it out, or use trl.")

    def training_rules(self, flow: Flow) -> list[Rule]:
        actor, name = table.training_call(flow), self.name
        found = [
            *super().training_rules(flow),
            *offloads_with_checkpointing(name),
            _SPLITS_NEED_FSDP,
            rules.TP_DIVIDES_KV_HEADS,
            rules.TP_DIVIDES_MLP,
        ]
        found += rules.when(lambda _, x: x.cp > 1, rules.only(f"{name} with cp", "fsdp_group", 0))
        if flow.name == "dpo":
            found += [rules.only(f"{name} in DPO", key, 1) for key in self.parallel_keys]
        if actor.lora_rank or actor.model.experts or actor.model.tied_embeddings:
            found.append(rules.only(f"{name} with LoRA, experts or tied embeddings", "tp", 1))
        if actor.fused_loss:
            found.append(rules.only(f"{name} with Liger's fused loss", "tp", 1))
        if actor.packing:
            ring = rules.only(f"{name} with packing and cp", "micro_batch", 1)
            found += rules.when(lambda _, x: x.cp > 1, ring)
        if actor.sharding != "deepspeed" and actor.qlora and flow.name == "dpo":
            found.append(rules.only(f"{name} with QLoRA in DPO, without DeepSpeed,", "zero", 0))
        if actor.sharding != "deepspeed" and actor.dtype == "fp16" and not actor.lora_rank:
            # PyTorch cannot unscale the gradients of weights that were loaded in fp16.
            found.append(rules.only(f"{name} in fp16, without DeepSpeed,", "zero", 3))
        return found

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        tree, files = self.tree(values, folder, "deepspeed")
        if tree.get(LIGER_LOSS):
            theirs = tree.get("plugins", [])
            listed = theirs if isinstance(theirs, list) else [theirs]
            tree["plugins"] = listed if LIGER_PLUGIN in listed else [*listed, LIGER_PLUGIN]
        return [str(folder / FILE)], {FILE: yaml_document(tree)} | files


ENGINE = Axolotl()

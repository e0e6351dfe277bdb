"""Users' jobs for MaxText: a YAML file that inherits from others, and overrides."""

from math import prod
from pathlib import Path
from typing import Any, ClassVar

from meshwright.base.errors import InputError
from meshwright.engines.importers.importer import Importer, external_engine
from meshwright.engines.importers.inheritance import load_inherited
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.engines.reading.rows import DIMENSIONS
from meshwright.spec.job import Job
from meshwright.spec.model import Model
from meshwright.spec.shapes import model_from_shape, reshape

_AXES = {
    "data": ("diloco",),
    "fsdp": ("fsdp_transpose",),
    "tensor": ("tensor_transpose", "tensor_sequence"),
    "context": ("sequence", "context_usp_ulysses"),
    "expert": (),
    "pipeline": (),
}
"""The axes of the table, each with the others that divide the work in the same way."""
_BASE_SHAPE = {"layers": 16, "hidden": 2048, "heads": 16, "kv_heads": 16, "ffn": 7168}
_BASE_SHAPE |= {"head_dim": 128, "vocab": 32000}
"""From MaxText's base.yml."""
_OWN_SHAPE = ("base_num_decoder_layers", "base_emb_dim", "base_mlp_dim", "num_experts")


class MaxTextImporter(Importer):
    model_settings: ClassVar = {"actor": ("model_name",)}
    starts_ranks = True

    def gather(self, sheet: SettingSheet) -> None:
        entry = sheet.entry
        named = entry.config_setting
        # The engine's table has the defaults of base.yml.
        if not (named and Path(named.text).name == "base.yml"):
            if not entry.config:
                return super().gather(sheet)
            load_inherited(sheet, entry.config, "base_config", built_in=("base.yml",))
        sheet.load_arguments()
        _load_environment(sheet)

    def model(self, sheet: SettingSheet, role: str) -> Model | None:
        if role != "actor":
            return None
        is_named = sheet.text("model_name") not in ("", "default")
        named = super().model(sheet, role) if is_named else None
        # The name is that of one of MaxText's own files, and so no guess.
        sheet.assumed.pop("model", None)
        if named and not sheet.get("override_model_config"):
            for name in _OWN_SHAPE:
                if name in sheet.values and not sheet.entry.printed:
                    sheet.ignore(name, "has no effect without override_model_config.")
            return named
        shape = self._stated_shape(sheet)
        try:
            return reshape(named, shape) if named else model_from_shape(_scaled(sheet, shape))
        except InputError as error:
            raise sheet.entry.error(error.message, error.remedy) from None

    def _stated_shape(self, sheet: SettingSheet) -> dict[str, Any]:
        shape: dict[str, Any] = {}
        for row in self.engine.table:
            dimension = row.quantity.removeprefix("model.").replace("v_dim", "head_dim")
            dimension = dimension.replace("mla_head_dim", "mla_v_dim")
            if dimension in DIMENSIONS and not row.values and row.names[0] in sheet:
                shape[dimension] = sheet.need(row.names[0], "--model MODEL")
        if "mlp_activations" in sheet:
            shape["gated"] = "linear" in sheet.text("mlp_activations")
        if shape.get("experts", 1) == 1 and "base_moe_mlp_dim" not in sheet:
            shape = {key: v for key, v in shape.items() if not key.startswith(("expert", "top_k"))}
        return shape

    def translate(self, sheet: SettingSheet, job: Job) -> None:
        if sheet.get("hardware", "tpu") == "tpu":
            sheet.assumed["hardware"] = (
                f"The job is set up for TPUs, and is estimated on {job.cluster.device.name}."
            )
        sheet.drop("hardware")
        if sheet.get("use_dpo"):
            raise sheet.error("use_dpo", "MaxText's DPO cannot be estimated")
        degrees = _fill_mesh(sheet, job)
        names = [f"{link}_{axis}_parallelism" for link in ("ici", "dcn") for axis in _AXES]
        batch_axes = [name for name in names if name.split("_")[1] in ("data", "fsdp", "expert")]
        sheet.state("layout.dp", lambda *sizes: prod(sizes), *batch_axes)
        if degrees["data"] > 1 and degrees["fsdp"] > 1:
            group = degrees["fsdp"] * degrees["expert"] * degrees["context"]
            sheet.state("layout.fsdp_group", lambda *_: group, *names[1::6])
        if (stages := degrees["pipeline"]) > 1:
            per_stage = sheet.count("num_layers_per_pipeline_stage", "--vpp N", 1)
            repeats = max(job.model.layers // (stages * max(per_stage, 1)), 1)
            usual = {"num_pipeline_microbatches": stages, "num_pipeline_repeats": repeats}
            for name, value in usual.items():
                if name not in sheet.unknown and sheet.get(name, -1) == -1:
                    sheet.put(name, value)
        policy = "remat_policy"
        sheet.state("layout.recompute", lambda p: _recompute(p or "full"), policy)
        if sheet.get(policy, "full") not in ("none", "full"):
            sheet.state("call.recompute_modules", _recomputed_modules, policy)
        if sheet.get(policy, "full") not in ("none", "full", "minimal_with_context"):
            sheet.ignore(policy, "is priced as selective recomputation.")
        if "adam" not in sheet.text("opt_type") and "opt_type" in sheet:
            sheet.ignore("opt_type", "is priced as AdamW.")
        if sheet.get("quantization") and "fp8" not in sheet.text("quantization"):
            sheet.ignore("quantization", "is not priced, so the job may be faster.")

    def switches(self, sheet: SettingSheet, job: Job) -> dict[str, int]:
        if sheet.get("weight_dtype") != "bfloat16":
            return {}
        if sheet.get("mu_dtype") == "float32":
            sheet.ignore("mu_dtype", "is priced as 16 bits, so the job needs more memory.")
        return {"pure_16_bit": 1}


def _load_environment(sheet: SettingSheet) -> None:
    """Apply variables such as M_REMAT_POLICY, which MaxText puts on top of its config."""
    command = sheet.entry.command
    overridden = {setting.key for setting in sheet.overrides}
    for variable, setting in command.env.items() if command else ():
        name = variable.removeprefix("M_").lower()
        if variable == f"M_{name.upper()}" and name not in overridden:
            sheet.load(None, [setting])
            sheet.derive(name, lambda value: value, sheet.key(variable))


def _recompute(policy: str) -> str:
    return policy if policy in ("none", "full") else "selective"


def _recomputed_modules(policy: str) -> tuple[str, ...] | None:
    """Return what a policy repeats that keeps nothing of the MLP, as all but `minimal` do."""
    keeps_mlp = policy.startswith("minimal") and "offload" not in policy
    return None if keeps_mlp else ("core_attn", "layernorm", "mlp", "moe")


def _scaled(sheet: SettingSheet, stated: dict[str, Any]) -> dict[str, Any]:
    """Return the shape of a job that names no model, with `global_parameter_scale` applied."""
    shape = _BASE_SHAPE | stated
    doublings = max(sheet.count("global_parameter_scale", "--model MODEL", 1), 1).bit_length() - 1
    every, rest = divmod(doublings, 3)
    scales = dict.fromkeys(("heads", "kv_heads", "ffn"), every + (rest > 0))
    scales |= {"hidden": every + (rest > 1), "layers": every}
    return shape | {key: shape[key] * 2**scale for key, scale in scales.items()}


def _fill_mesh(sheet: SettingSheet, job: Job) -> dict[str, int]:
    """Replace each -1 by the devices that the other axes leave, and return the whole degrees."""
    within, across = (_axis_sizes(sheet, link) for link in ("ici", "dcn"))
    stated, stated_across = (abs(prod(sizes.values())) for sizes in (within, across))
    gpus = job.cluster.gpus
    # A slice is a node, unless the axes within it need more.
    devices = min(gpus, job.cluster.gpus_per_node)
    if devices % stated or (-1 in within.values() and -1 not in across.values()):
        devices = max(gpus // stated_across, stated)
    if -1 not in within.values():
        devices = stated
    left = {"ici": devices // stated, "dcn": gpus // (devices * stated_across)}
    for link, sizes in (("ici", within), ("dcn", across)):
        for axis, size in sizes.items():
            sizes[axis] = max(left[link], 1) if size == -1 else size
            names = [f"{link}_{each}_parallelism" for each in (axis, *_AXES[axis])]
            sheet.put(names[0], sizes[axis], *names)
    return {axis: within[axis] * across[axis] for axis in _AXES}


def _axis_sizes(sheet: SettingSheet, link: str) -> dict[str, int]:
    defaults = external_engine("maxtext").engine_defaults
    sizes = {}
    for axis, others in _AXES.items():
        names = [f"{link}_{each}_parallelism" for each in (axis, *others)]
        factors = [sheet.count(n, "its value, as NAME=N", defaults.get(n, 1)) or 1 for n in names]
        sizes[axis] = -1 if min(factors) < 0 else prod(factors)
    return sizes

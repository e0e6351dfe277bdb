"""The built-in trainer: pretraining and fine-tuning of a Hugging Face model, on FSDP2."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from meshwright.base.errors import InputError
from meshwright.engines.builtin import common, resuming
from meshwright.engines.builtin.data_checks import check_data
from meshwright.engines.builtin.data_rows import Kind
from meshwright.engines.builtin.data_sources import Data
from meshwright.engines.builtin.evaluation import EvalSettings, check_eval_data
from meshwright.engines.builtin.resuming import Traits
from meshwright.engines.builtin.settings import parse_settings, planned
from meshwright.engines.interface import Command, Role, SettingError, Settings

if TYPE_CHECKING:
    from meshwright.base.rundir import RunDir
    from meshwright.spec.cluster import Cluster
    from meshwright.spec.flow import Call, Flow
    from meshwright.spec.job import Job
    from meshwright.spec.space import Space


class TrainSettings(EvalSettings):
    data: Data = None
    """None means synthetic tokens or images."""
    assistant_turns: Literal["all", "last"] = "all"


def packs_rows(call: Call) -> bool:
    """Return whether a sample is a pack of rows. With a mean length, a plan counts rows."""
    return bool(call.packing and not call.mean_seq_len)


def train_traits(flow: Flow, settings: TrainSettings, workdir: Path) -> Traits:
    """Return the settings and inputs to compare when a checkpoint of this engine is resumed."""
    (call,) = flow.calls
    samples = {"batch.seq_len": resuming.plain_trait(call.seq_len, "noted")}
    if flow.name == "sft":
        samples["plan.packing"] = resuming.plain_trait(packs_rows(call), "noted")
        samples["settings.assistant_turns"] = resuming.plain_trait(
            settings.assistant_turns, "noted"
        )
    data = resuming.data_traits("settings.data", settings.data, workdir)
    return resuming.training_traits(flow, settings, workdir) | samples | data


class TrainEngine(common.BuiltinEngine):
    name = "train"
    flows = ("train", "sft")
    zero_stages: ClassVar = {"train": (0, 2, 3)}
    barrier = False
    options = (*common.BuiltinEngine.options, "packing")

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        # Rows that are not packed are not padded either, so the plan must not count padding.
        return super().prepare(replace(job, packing=job.packing or None), settings)

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        if [(call.kind, call.scalar_head) for call in flow.calls] != [("train", False)]:
            raise InputError(
                f"the train engine runs the flows train and sft, not {flow.name}",
                remedy="For a flow of several calls, use the rl engine.",
            )
        if flow.calls[0].mean_seq_len and flow.name != "sft":
            raise InputError(
                "the train engine cuts text into whole sequences, so mean_seq_len does not apply",
                remedy="Leave it out, or use the sft flow.",
            )
        return super().space(flow, cluster)

    def command(self, role: Role) -> Command:
        settings = parse_settings(TrainSettings, role.settings)
        _, flow = planned(role)
        for key in ("data", "eval_data"):
            if getattr(settings, key) and flow.calls[0].model.architecture.encoder:
                raise SettingError(
                    ("settings", key),
                    "the train engine gives a ViT synthetic images only",
                    remedy=f"Leave `{key}` out.",
                )
        if "assistant_turns" in settings.model_fields_set and flow.name != "sft":
            message = "assistant_turns has no effect without `flow: sft`"
            raise SettingError(("settings", "assistant_turns"), message)
        kind: Kind = "sft" if flow.name == "sft" else "text"
        if settings.data:
            check_data(role, "data", settings.data, kind)
        check_eval_data(role, settings, kind)
        return common.start(self.name, role, settings)

    def check_resume(self, role: Role, run: RunDir, *, recompiled: bool) -> list[str]:
        return resuming.check_training(
            role, run.checkpoints, TrainSettings, train_traits, recompiled
        )


ENGINE = TrainEngine()

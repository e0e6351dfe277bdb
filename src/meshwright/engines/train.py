"""The built-in trainer: pretraining and fine-tuning of a Hugging Face model, on FSDP2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from meshwright.base.errors import InputError
from meshwright.engines import builtin
from meshwright.engines.datasets import check_rows, is_json_lines
from meshwright.engines.interface import Command, Engine, Role, SettingError

if TYPE_CHECKING:
    from meshwright.spec.cluster import Cluster
    from meshwright.spec.flow import Flow
    from meshwright.spec.space import Space


class TrainSettings(builtin.Training):
    data: str = ""
    """Empty means synthetic tokens or images."""


class TrainEngine(Engine):
    name = "train"
    flows = ("train", "sft")

    def space(self, flow: Flow, cluster: Cluster) -> Space:
        from meshwright.spec.space import Space

        if [(call.kind, call.scalar_head) for call in flow.calls] != [("train", False)]:
            raise InputError(
                f"the train engine runs the flows train and sft, not {flow.name}",
                remedy="For a flow of several calls, use the rl engine.",
            )
        builtin.check_calls(self.name, flow)
        rules = builtin.layout_rules(self.name, {"train": (0, 2, 3)})
        return Space(self.name, builtin.FRAMEWORK, rules)

    def command(self, role: Role) -> Command:
        settings = builtin.parse_settings(TrainSettings, role.settings)
        _, flow = builtin.planned(role)
        if settings.data and flow.calls[0].model.architecture.encoder:
            raise SettingError(
                ("settings", "data"),
                "the train engine gives a ViT synthetic images only",
                remedy="Leave `data` out.",
            )
        path = builtin.find_input(role, "data", settings.data) if settings.data else None
        if path and (flow.name == "sft" or is_json_lines(path)):
            check_rows(path, "sft" if flow.name == "sft" else "text")
        return builtin.start(self.name, role, settings)


ENGINE = TrainEngine()

"""transformers' Trainer: the `TrainingArguments` of a user's own script."""

from pathlib import Path

from meshwright.engines.external.huggingface import rows
from meshwright.engines.external.huggingface.family import (
    SECTION_FILES,
    TrainerFamily,
    offloads_with_checkpointing,
    parser_arguments,
)
from meshwright.engines.shared import table
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import PlannedCall, maps
from meshwright.spec.flow import Flow
from meshwright.spec.rules import Rule


def _script_note(c: PlannedCall) -> str:
    call = c.call
    loaded = "fp32" if rows.updates_loaded_weights(c) else call.dtype
    duties = [
        f"load {c.model.name} in {'4 bits' if call.qlora else loaded} after it parses these",
        f"feed sequences of at most {call.seq_len} tokens",
    ]
    if call.packing:
        duties.append("collate them without padding")
    if call.lora_rank:
        duties.append(f"add LoRA adapters of rank {call.lora_rank} to all linear layers")
    return f"The plan needs your script to {', to '.join(duties[:-1])}, and to {duties[-1]}."


_TABLE = (
    *rows.TRAINING_ARGUMENTS,
    maps("gradient_checkpointing", "layout.recompute", table.CHECKPOINTING),
    maps("gradient_checkpointing_kwargs.offload", "call.offload_activations", unset_at=False),
    maps("use_liger_kernel", "call.fused_loss"),
    table.note("This needs the package liger-kernel.", when="call.fused_loss"),
    table.note(_script_note),
)


class Trainer(TrainerFamily):
    name = "trainer"
    version = "5.27"
    flows = ("sft", "train")
    table = _TABLE
    # The user's script loads the model and the data.
    script_options = ("qlora", "packing")
    lora = True

    def training_rules(self, flow: Flow) -> list[Rule]:
        return [*super().training_rules(flow), *offloads_with_checkpointing(self.name)]

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        tree, files = self.tree(values, folder, *SECTION_FILES)
        return parser_arguments(tree), files


ENGINE = Trainer()

"""Hugging Face's Trainer. Its loss dicts hold neither step nor time; its progress bar has both."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import (
    DICT_VALUE,
    DICT_VALUE_ENDS,
    SAVING,
    TRAINER_EVALUATION,
    TRL_FIELDS,
)
from meshwright.measure.dialects.deepspeed import TIMER

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    from meshwright.measure.progress_bars import trainer_records

    return trainer_records(rows)


DIALECT = Dialect(
    "hf-trainer",
    {
        "loss": Line(
            "step",
            ("{'loss': ", '{"loss": '),
            (
                Field("loss", f"\\{{.loss{DICT_VALUE}"),
                Field("epoch", f"epoch{DICT_VALUE}"),
                Field("lr", f"learning_rate{DICT_VALUE}"),
                Field("grad_norm", f"grad_norm{DICT_VALUE}"),
                *TRL_FIELDS,
            ),
            begins=r"\{.loss.: ",
            ends=DICT_VALUE_ENDS,
            requires=("loss", "epoch"),
        ),
        "bar": Line(
            "aside",
            ("s/it]", "it/s]", "s/it,", "it/s,"),
            (
                Field("step", r"\|\s*#/"),
                Field("total_steps", r"/# \["),
                Field("elapsed_s", r" \[((?:\d+:)?\d\d:\d\d)<"),
                Field("step_s", r",\s*#s/it"),
                Field("steps_per_s", r",\s*#it/s"),
            ),
            begins=r"\|\s*\d+/\d+ \[",
            requires=("step", "total_steps", "elapsed_s"),
        ),
        "summary": Line(
            "aside",
            ("train_steps_per_second'",),
            (Field("steps_per_s", f"train_steps_per_second{DICT_VALUE}"),),
            ends=DICT_VALUE_ENDS,
            requires=("steps_per_s",),
        ),
        "timer": replace(TIMER, role="aside"),
        "evaluation": TRAINER_EVALUATION,
        "saving": SAVING,
        "start": Line("start", ("***** Running training *****",)),
        "end": Line("end", ("'train_runtime'", '"train_runtime"', "Training completed. Do not")),
        "batch": Line("fact", ("Total train batch size",), (Field("global_batch", r"\) = #"),)),
        "total": Line("fact", ("Total optimization steps",), (Field("total_steps", r"steps = #"),)),
        "limit": Line("fact", ("max_steps=",), (Field("total_steps", r"(?<!\w)max_steps=(\d+),"),)),
    },
    records=_records,
    settings=r"  ([A-Z][\w &.,()]+) = (.*)",
)

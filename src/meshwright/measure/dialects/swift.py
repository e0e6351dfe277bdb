"""ms-swift: the Trainer's loss dicts, with the step, the elapsed time and the memory added."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshwright.base.units import GIB
from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import (
    DICT_VALUE,
    DICT_VALUE_ENDS,
    SAVING,
    TRAINER_EVALUATION,
    TRL_FIELDS,
)

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns

_ELAPSED = r"""elapsed_time['"]: ['"]"""


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    from meshwright.measure.progress_bars import swift_records

    return swift_records(rows["step"])


DIALECT = Dialect(
    "swift",
    {
        "step": Line(
            "step",
            ("global_step/max_steps",),
            (
                Field("step", r"""global_step/max_steps['"]: ['"](\d+)/"""),
                Field("total_steps", r"""global_step/max_steps['"]: ['"]\d+/(\d+)['"]"""),
                Field("loss", f"'loss{DICT_VALUE}"),
                Field("loss", f'"loss{DICT_VALUE}'),
                Field("reserved_bytes", rf"memory\(GiB\){DICT_VALUE}", GIB),
                Field("days_s", rf"{_ELAPSED}(\d+)d", 86400),
                Field("hours_s", rf"{_ELAPSED}(?:\d+d )?(\d+)h", 3600),
                Field("minutes_s", rf"{_ELAPSED}(?:\d+[dh] )*(\d+)m", 60),
                Field("seconds_s", rf"{_ELAPSED}(?:\d+[dhm] )*(\d+)s"),
                Field("steps_per_s", rf"train_speed\(iter/s\){DICT_VALUE}"),
                Field("step_s", rf"train_speed\(s/it\){DICT_VALUE}"),
                *TRL_FIELDS,
            ),
            begins=r"""\{['"]""",
            ends=DICT_VALUE_ENDS,
            requires=("step", "loss", "seconds_s"),
        ),
        "evaluation": TRAINER_EVALUATION,
        "saving": SAVING,
        "end": Line("end", ("'train_runtime'", '"train_runtime"')),
    },
    records=_records,
)

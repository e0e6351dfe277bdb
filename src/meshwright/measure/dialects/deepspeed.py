"""DeepSpeed's own lines, printed every `steps_per_print` steps."""

from meshwright.base.units import GIB
from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

TIMER = Line(
    "step",
    ("SamplesPerSec=",),
    (
        Field("step", r"global_step=#"),
        Field("step", r"\d/#,"),
        Field("samples_per_s", r"CurrSamplesPerSec=#"),
        Field("samples_per_s", r" SamplesPerSec=#"),
        Field("peak_bytes", r"MaxMemAllocated=#GB", GIB),
    ),
    begins=r"epoch=\d+/micro_step|(?<![\d=/])\d+/\d+, \w*SamplesPerSec",
    requires=("step", "samples_per_s"),
)

DIALECT = Dialect(
    "deepspeed",
    {
        "pipeline": Line(
            "step",
            ("iter time (s):",),
            (
                Field("step", r"steps: #"),
                Field("step_s", r"iter time \(s\): #"),
                Field("loss", r"loss: #"),
                Field("samples_per_s", r"samples/sec: #"),
            ),
            begins=r"steps: \d+ loss:",
            requires=("step", "step_s"),
        ),
        "timer": TIMER,
        "optimizer": Line(
            "step",
            (", skipped=",),
            (Field("step", r"step=#"),),
            begins=r"step=\d+, skipped=",
            first_step=1,
        ),
        "batch": Line(
            "start",
            (" train_batch_size ..",),
            (Field("global_batch", r" train_batch_size \.+ #"),),
        ),
        "saving": SAVING,
        "world": Line("fact", (" world_size ..",), (Field("gpus", r" world_size \.+ #"),)),
    },
    settings=r" (\w+) \.{3,} (.*)",
)

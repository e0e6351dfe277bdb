"""torchtitan, which prints no step time: that comes from its timestamps, or from `tps`."""

from meshwright.base.units import GIB
from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

DIALECT = Dialect(
    "torchtitan",
    {
        "step": Line(
            "step",
            ("GiB(",),
            (
                Field("step", r"step:\s*#"),
                # Pipeline stages that have no loss print -1.
                Field("loss", r"loss:\s*+(?!-\d)#"),
                Field("reserved_bytes", r"memory:\s*#GiB", GIB),
                Field("tokens_per_gpu_s", r"[tw]ps:\s*#"),
                Field("tflops", r"tflops:\s*#"),
                Field("mfu", r"mfu:\s*#%", 0.01),
            ),
            begins=r"(?<!validate )step:\s*\d+\s+loss:",
            ends=r"\s",
            requires=("step", "reserved_bytes"),
        ),
        "batch": Line(
            "fact",
            ("Trainer is initialized with", "Training starts at step"),
            (
                Field("global_batch", r"global batch size #"),
                Field("seq_len", r"sequence length #"),
                Field("tokens", r"# tokens per train step"),
                Field("total_steps", r"total steps #"),
            ),
        ),
        "saving": SAVING,
        "saved": Line(
            "pause", ("Finished saving the checkpoint",), (Field("save_s", r"in # seconds"),)
        ),
        "start": Line("start", ("Training starts at step",)),
        "end": Line("end", ("Training completed",)),
    },
)

"""MaxText. Steps start at 0."""

from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

DIALECT = Dialect(
    "maxtext",
    {
        "step": Line(
            "step",
            ("completed step:",),
            (
                Field("step", r"step:\s*#"),
                Field("step_s", r"seconds:\s*#"),
                Field("step_s", r"seconds:\s*(\d+\.\d{3})"),
                Field("loss", r"(?<!\w)loss:\s*#"),
                Field("loss", r"(?<!\w)loss:\s*(\d+\.\d{3}|nan|inf)"),
                Field("tokens", r"total_weights:\s*#"),
                Field("tflops", r"TFLOP/s(?:/device)?:\s*#"),
                Field("tokens_per_gpu_s", r"Tokens/s(?:/device)?:\s*#"),
                Field("mfu", r"MFU:\s*#%", 0.01),
            ),
            begins=r"completed step:",
            ends=r",",
            requires=("step", "step_s"),
        ),
        "batch": Line(
            "fact",
            (
                "param global_batch_size_to_train_on:",
                "param max_target_length:",
                "Config param steps:",
            ),
            (
                Field("global_batch", r"global_batch_size_to_train_on: #"),
                Field("seq_len", r"max_target_length: #"),
                Field("total_steps", r"Config param steps: #"),
            ),
        ),
        "saving": SAVING,
        "end": Line(
            "end", ("Early stop and exit loop after reaching", "Training stopped: Target loss")
        ),
    },
    settings=r"Config param (\w+): (.*)",
    counts_from=0,
)

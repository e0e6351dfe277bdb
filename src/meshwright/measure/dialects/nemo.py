"""NeMo 2's step lines, NeMo 1's progress bar, and NeMo AutoModel."""

from meshwright.base.units import GIB
from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

DIALECT = Dialect(
    "nemo",
    {
        "step": Line(
            "step",
            ("reduced_train_loss", "train_step_timing in s"),
            (
                # `iteration` starts again with each epoch.
                Field("step", r"global_step[:=]\s*#"),
                Field("final_step", r"iteration \d+/#"),
                Field("bar_step", r"\|\s*#/\d+ \["),
                Field("total_steps", r"\|\s*\d+/# \["),
                Field("step_s", r"train_step_timing in s[:=]\s*#"),
                Field("loss", r"reduced_train_loss[:=]\s*#"),
                Field("global_batch", r"global_batch_size[:=]\s*#"),
                Field("tflops", r"(?i:tflops)_per_GPU[:=]\s*#"),
                Field("tokens_per_gpu_s", r"tokens_per_sec_per_gpu[:=]\s*#"),
                Field("peak_bytes", r"max_memory_allocated[:=]\s*#"),
                Field("reserved_bytes", r"(?:peak_memory_usage|max_memory_reserved)[:=]\s*#"),
            ),
            begins=r"Training epoch \d|Epoch \d+:|^",
            ends=r"[\s,|\]]",
        ),
        "automodel": Line(
            "step",
            ("| num_label_tokens",),
            (
                Field("step", r"step #"),
                Field("loss", r"\| loss #"),
                Field("peak_bytes", r"\| mem # GiB", GIB),
                Field("tokens_per_gpu_s", r"\(#/gpu\)"),
            ),
            begins=r"step \d+ \| epoch",
            requires=("step", "peak_bytes"),
        ),
        "saving": SAVING,
        "end": Line("end", ("`Trainer.fit` stopped:", "Signaling Trainer to stop")),
    },
)

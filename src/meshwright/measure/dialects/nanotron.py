"""nanotron, whose numbers have three digits and a suffix: `11.5K`."""

from meshwright.base.units import MIB
from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

DIALECT = Dialect(
    "nanotron",
    {
        "step": Line(
            "step",
            ("time_per_iteration_ms:",),
            (
                Field("step", r"iteration:\s*#\s*/"),
                Field("final_step", r"iteration:\s*\d+\s*/\s*#"),
                Field("step_s", r"time_per_iteration_ms:\s*#", 1e-3),
                Field("loss", r"lm_loss:\s*#"),
                # The releases that dropped `elapsed_` count the batch in tokens.
                Field("global_batch", r"elapsed_time_per_.*global_batch_size:\s*#"),
                Field("tokens", r" time_per_iteration_ms.*global_batch_size:\s*#"),
                Field("tokens_per_s", r"tokens_per_sec:\s*#"),
                Field("tflops", r"model_tflops_per_gpu:\s*#"),
                Field("reserved_bytes", r"cuda_max_memory_reserved:\s*#"),
            ),
            begins=r"iteration:\s*\d+\s*/",
            ends=r"\s*\|",
            requires=("step", "step_s"),
        ),
        "memory": Line(
            "extra",
            ("MiB. Peak allocated",),
            (
                Field("peak_bytes", r"Peak allocated:? #MiB", MIB),
                Field("reserved_bytes", r"Peak reserved: #MiB", MIB),
            ),
        ),
        "saving": SAVING,
        "start": Line("start", ("[Start training]",), (Field("seq_len", r"sequence_length: #"),)),
    },
)

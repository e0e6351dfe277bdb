"""Megatron-LM, and those that print as it does: its DeepSpeed forks, MindSpeed, Bridge, NeoX."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshwright.base.units import GIB, MIB
from meshwright.measure.dialect import NOT_FINITE, Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns

_IS = r"\s*[:=]\s*"
_TIME = r"elapsed[ _]time[ _]per[ _]iteration"

_STEP = Line(
    "step",
    (
        "elapsed time per iteration",
        "elapsed_time_per_iteration_ms=",
        "elapsed_time_per_iteration_s",
    ),
    (
        Field("step", r"iteration[\s=]+#\s*/"),
        Field("final_step", r"iteration[\s=]+\d+\s*/\s*#"),
        Field("step_s", rf"{_TIME}(?: \(ms\)|_ms){_IS}#", 1e-3),
        Field("step_s", rf"{_TIME}(?: \(s\)|_s){_IS}#"),
        # The decimals show that a time is whole, even where the line ends with it.
        Field("step_s", rf"{_TIME}(?: \(ms\)|_ms){_IS}(\d+\.\d+)", 1e-3),
        Field("step_s", rf"{_TIME} \(s\){_IS}(\d+\.\d\d+)"),
        Field("global_batch", rf"global[ _]batch[ _]size{_IS}#"),
        Field("loss", r"\|\s*lm[ _]loss[\s:=]+#"),
        Field("loss", rf"\|\s*loss{_IS}#"),
        Field(
            "loss", rf"\|(?![\w /-]*(?:load_balancing|\bz|aux|mtp_\d+)[ _]loss)[\w /-]*loss{_IS}#"
        ),
        Field("bad_norm", rf"grad[ _]norm{_IS}(nan)"),
        Field("skipped", rf"skipped[ _]iterations{_IS}#"),
        Field("scale", rf"loss[ _]scale{_IS}#"),
        Field("nans", rf"nan[ _]iterations{_IS}#"),
        Field("seq_len", rf"actual[ _]seqlen{_IS}#"),
        Field("tflops", rf"(?:\(TFLOP/s/GPU\)|\bTFLOPs){_IS}#"),
        Field("tokens_per_gpu_s", rf"(?:\(tgs\)|_tgs|\(tokens/s/GPU\)){_IS}#"),
        Field("peak_bytes", rf"max_memory_allocated\(GB\){_IS}#", GIB),
        Field("reserved_bytes", rf"max_memory_reserved\(GB\){_IS}#", GIB),
    ),
    begins=r"iteration[\s=]+\d+\s*/",
    ends=r"\s*[|/]",
    requires=("step", "step_s"),
)


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    """Restore the NaN losses that Megatron omits, apart from those of steps that fp16 skipped."""
    import numpy as np

    steps = rows["step"]
    loss = steps.get("loss")
    absent = np.isnan(loss)
    expected = np.logical_or.accumulate(~absent) | np.isinf(steps.get("bad_norm"))
    # Under DeepSpeed a skipped step is not counted, and only its loss scale shows that it is fp16.
    unexplained = absent & expected & (steps.get("skipped") == 0) & ~(steps.get("scale") > 1)
    lost = (absent & (steps.get("nans") > 0)) | unexplained
    # fp16 recovers from a NaN by skipping the step. Only one that lasts is a failure.
    lasting = lost & ~np.logical_or.accumulate(~absent[::-1])[::-1]
    steps = steps.without("skipped", "scale", "bad_norm")
    if not lost.any():
        return steps
    return steps.with_(
        loss=np.where(lasting, NOT_FINITE, loss), nans=np.fmax(steps.get("nans"), lost)
    )


DIALECT = Dialect(
    "megatron",
    {
        "step": _STEP,
        "memory": Line(
            "extra",
            ("memory (MB) |", "memory (GB) |"),
            (
                Field("peak_bytes", r"\(MB\).*max allocated: #", MIB),
                Field("reserved_bytes", r"\(MB\).*max (?:reserved|cached): #", MIB),
                Field("peak_bytes", r"mem-max-allocated-gigabytes: #", 1e9),
                Field("reserved_bytes", r"mem-max-reserved-gigabytes: #", 1e9),
            ),
        ),
        "arguments": Line(
            "fact",
            (" seq_length ..", " world_size ..", " global_batch_size ..", " exit_interval .."),
            (
                Field("seq_len", r" seq_length \.+ #"),
                # DeepSpeed's config.py gives its data-parallel size the same name.
                Field("gpus", r"^(?!.*config\.py).* world_size \.+ #"),
                Field("global_batch", r" global_batch_size \.+ #"),
                Field("exit_interval", r" exit_interval \.+ #"),
            ),
        ),
        "saving": SAVING,
        # Its timers print `name ....: (min, max)` over the ranks or, in forks, `name: time`.
        "timers": Line(
            "pause",
            ("save-checkpoint ..", "save-checkpoint: ", " evaluate .."),
            (
                Field("save_s", r"save-checkpoint \.+: \([\d.]+, #\)", 1e-3),
                Field("save_s", r"save-checkpoint(?: \.+)?: #", 1e-3),
                Field("validation_s", r" evaluate \.+: \([\d.]+, #\)", 1e-3),
            ),
        ),
        "start": Line("start", ("[before the start of training step]",)),
        "end": Line(
            "end",
            (
                "[after training is done]",
                "exiting program at iteration",
                "exiting the program at iteration",
            ),
        ),
        # Not "after receiving SIGTERM", which is no end that the job chose.
        "duration": Line(
            "end", ("exiting program after ",), begins=r"exiting program after [\d.]+ minutes"
        ),
    },
    records=_records,
    settings=r" (\w+) \.{3,} (.*)|(padded vocab) \(size: .*new size: (\d+)",
    shape={
        "layers": "num_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_query_groups",
        "head_dim": "kv_channels",
        "ffn": "ffn_hidden_size",
        "gated": "swiglu",
        "grouped": "group_query_attention",
        "untied": "untie_embeddings_and_output_weights",
        "experts": "num_experts",
        "latent": "multi_latent_attention",
        "seq_len": "seq_length",
        "global_batch": "global_batch_size",
        "gpus": "world_size",
        "dp": "data_parallel_size",
        "tp": "tensor_model_parallel_size",
        "pp": "pipeline_model_parallel_size",
        "cp": "context_parallel_size",
        "micro_batch": "micro_batch_size",
        "recompute": "recompute_granularity",
        "sharded": "use_distributed_optimizer",
    },
)

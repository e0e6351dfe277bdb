"""slime and miles: Python dicts, `step N: {...}` for an update, `perf N: {...}` for a rollout."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshwright.measure.dialect import Dialect, Field, Line

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns

_IS = r"':\s*(?:(?:np\.\w+|tensor)\()?#"
_ENDS = r"[,})]"
_PERF = r"perf\s+\d+\s*:\s+\{"

# The step is `train_wait` plus `train`. The three passes are inside `train`; all else, with the
# rollout and evaluation, is inside `train_wait`.
_TIMERS = {
    "log_probs": "logprob_s",
    "ref_log_probs": "reference_s",
    "actor_train": "train_s",
    "update_weights": "sync_s",
    "sleep": "offload_s",
    "wake_up": "offload_s",
    "save_model": "save_s",
    "train_wait": "idle_s",
}


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    from meshwright.measure.rl_records import slime_records

    return slime_records(rows)


DIALECT = Dialect(
    "slime",
    {
        "perf": Line(
            "step",
            ("'perf/step_time'", "'perf/total_train_time'"),
            (
                Field("step", r"perf\s+#\s*:"),
                Field("step_s", f"perf/step_time{_IS}"),
                Field("step_s", f"perf/total_train_time{_IS}"),
                Field("tflops", f"perf/actor_train_tflops{_IS}"),
                Field("train_tokens_per_s", f"perf/actor_train_tok_per_s{_IS}"),
                Field("", rf"perf/(\w+)_time{_IS}", columns=_TIMERS),
            ),
            begins=_PERF,
            ends=_ENDS,
            requires=("step", "step_s"),
        ),
        "step": Line(
            "step",
            ("{'train/",),
            (Field("step", r"step\s+#\s*:"), Field("loss", f"train/loss{_IS}")),
            begins=r"(?<!critic-)step\s+\d+\s*:\s+\{",
            ends=_ENDS,
        ),
        # The rollout manager prints another `perf N:`, a step early if it runs ahead.
        "generation": Line(
            "aside",
            ("'perf/rollout_time'",),
            (
                Field("step", r"perf\s+#\s*:"),
                Field("generate_s", f"perf/rollout_time{_IS}"),
                Field("mean_response_len", f"rollout/response_len/mean{_IS}"),
                Field("min_response_len", f"rollout/response_len/min{_IS}"),
                Field("max_response_len", f"rollout/response_len/max{_IS}"),
                Field("clip_ratio", f"rollout/truncated_ratio{_IS}"),
            ),
            begins=_PERF,
            ends=_ENDS,
        ),
        "samples": Line(
            "aside",
            ("'rollout/response_lengths'",),
            (
                Field("step", r"rollout\s+#\s*:"),
                Field("mean_response_len", f"rollout/response_lengths{_IS}"),
                Field("mean_total_len", f"rollout/total_lengths{_IS}"),
                Field("clip_ratio", f"rollout/truncated{_IS}"),
            ),
            begins=r"rollout\s+\d+\s*:\s+\{",
            ends=_ENDS,
        ),
        "validation": Line("aside", (": {'eval/",), begins=r"eval\s+\d+\s*:", requires=()),
        "rollout": Line(
            "fact", ("'rollout/raw_reward'",), (Field("reward", f"raw_reward{_IS}"),), ends=_ENDS
        ),
        "total": Line("fact", (" num_rollout ..",), (Field("total_steps", r"num_rollout \.+ #"),)),
    },
    records=_records,
    settings=r" (\w+) \.{3,} (.*)",
    counts_from=0,
)

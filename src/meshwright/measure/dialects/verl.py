"""verl: `step:N - key:value - key:value`. A step that only validates is no record."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshwright.base.units import GIB
from meshwright.measure.dialect import Dialect, Field, Line

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns

_IS = r":\s*(?:(?:np\.\w+|tensor)\()?#"
_NOT_CUT = r"(?=.*(?:update_actor:\S+\s|critic/score))"
_BEGINS = r"step:(?<![\w/]step:)\d+\s+- "
_ENDS = r"[\s),]"

_TIMERS = {
    "gen": "generate_s",
    "gen_max": "generate_s",
    "reward": "reward_s",
    "old_log_prob": "logprob_s",
    "ref": "reference_s",
    "RefPolicy": "reference_s",
    "Role.RefPolicy": "reference_s",
    "values": "critic_score_s",
    "update_critic": "critic_train_s",
    "update_actor": "train_s",
    "update_weights": "sync_s",
    "testing": "validation_s",
    "save_checkpoint": "save_s",
    # What these mean depends on the regime, and `verl_records` settles it.
    "reshard": "reshard_s",
    "generate_sequences": "engine_s",
    "generate_async": "overlapped_s",
    "wait_prev_gen": "wait_s",
    "sync_rollout_weights": "split_sync_s",
}
_LENGTHS = {
    "prompt_length/mean": "mean_prompt_len",
    "prompt_length/max": "max_prompt_len",
    "response_length/mean": "mean_response_len",
    "response_length/min": "min_response_len",
    "response_length/max": "max_response_len",
    "response_length/clip_ratio": "clip_ratio",
}


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    from meshwright.measure.rl_records import verl_records

    return verl_records(rows)


DIALECT = Dialect(
    "verl",
    {
        "step": Line(
            "step",
            (
                "timing_s/step:",
                "perf/time_per_step:",
                "timing/gen:",
                "timing_s/gen:",
                "train/loss:",
            ),
            (
                Field("step", r"step:#"),
                Field("step_s", f"timing_s/step{_IS}"),
                Field("step_s", f"perf/time_per_step{_IS}"),
                Field("step_s", rf"train/time\(s\){_IS}"),
                Field("phases_s", rf"timing/{_NOT_CUT}(?!testing|save)\w+{_IS}", total=True),
                Field("loss", f"actor/pg_loss{_IS}"),
                Field("loss", f"train/loss{_IS}"),
                Field("reward", f"critic/rewards/mean{_IS}"),
                Field("tokens", f"perf/total_num_tokens{_IS}"),
                Field("tokens_per_gpu_s", f"perf/throughput{_IS}"),
                Field("mfu", f"perf/mfu/actor(?:_train)?{_IS}"),
                Field("peak_bytes", f"perf/max_memory_allocated_gb{_IS}", GIB),
                Field("reserved_bytes", f"perf/max_memory_reserved_gb{_IS}", GIB),
                Field("version", f"fully_async/count/current_param_version{_IS}"),
                Field("", rf"timing(?:_s)?/([\w.]+){_IS}", columns=_TIMERS),
                *(Field(column, f" {key}{_IS}") for key, column in _LENGTHS.items()),
            ),
            begins=_BEGINS,
            ends=_ENDS,
        ),
        "sync": Line(
            "aside",
            ("timing_s/param_sync:",),
            (
                Field("step", r"step:#"),
                Field("sync_s", f"timing_s/param_sync{_IS}"),
                Field("validation_s", f"timing_s/wait_last_valid{_IS}"),
            ),
            begins=_BEGINS,
            ends=_ENDS,
        ),
        "start": Line("start", ("Total training steps:",), (Field("total_steps", r"steps: #"),)),
        "bar": Line("fact", ("Training Progress:",), (Field("total_steps", r"\d/# \["),)),
        "end": Line("end", ("Final validation metrics:",)),
    },
    records=_records,
)

"""NeMo RL: a heading for each step, its results, its total time, and then a line per timer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshwright.measure.dialect import Dialect, Field, Line

if TYPE_CHECKING:
    from meshwright.measure.columns import Columns

# Timers that lie inside these, such as `idle/...` and `.../transfer_and_update_weights`, are left
# out. Validation has a timer of its own, and both it and `checkpointing` are inside the total.
_TIMERS = {
    "generation": "generate_s",
    "exposed_generation": "wait_s",
    "reward_calculation": "reward_s",
    "policy_and_reference_logprobs": "logprob_s",
    "value_inference": "critic_score_s",
    "value_training": "critic_train_s",
    "policy_training": "train_s",
    "prepare_for_generation": "sync_s",
    "prepare_for_generation/total": "sync_s",
    "weight_sync": "sync_s",
    "checkpointing": "save_s",
}
_OFFLOADS = ("logprob_inference_prep", "training_prep", "value_training_prep")


def _records(rows: Mapping[str, "Columns"]) -> "Columns":
    from meshwright.measure.rl_records import nemo_rl_records

    return nemo_rl_records(rows)


DIALECT = Dialect(
    "nemo-rl",
    {
        "time": Line(
            "step",
            ("Total step time: ",),
            (Field("step_s", r"Total step time: #s"),),
            begins="Total step time: ",
            requires=("step_s",),
        ),
        "heading": Line(
            "aside",
            ("===== Step ",),
            (Field("step", r"Step #/"), Field("total_steps", r"/# =")),
            requires=("step", "total_steps"),
        ),
        "epoch": Line(
            "aside",
            ("===== Epoch ",),
            (Field("epoch", r"Epoch #/"), Field("epochs", r"/# =")),
            requires=("epoch", "epochs"),
        ),
        "results": Line(
            "aside",
            (
                "• Loss: ",
                "• loss: ",
                "Avg Reward: ",
                "Avg Total Reward: ",
                "Mean Generation Length: ",
                "Generating responses for batch of size ",
            ),
            (
                Field("loss", r" [Ll]oss: #"),
                Field("reward", r"Avg (?:Total )?Reward: #"),
                Field("mean_response_len", r"Mean Generation Length: #"),
                Field("global_batch", r"batch of size (\d+)\.\.\."),
            ),
            requires=(),
        ),
        "logprobs": Line("aside", ("• policy_and_reference_logprobs: ",), requires=()),
        "limit": Line(
            "aside",
            ("'max_num_steps': ", " max_num_steps="),
            (Field("max_steps", r"max_num_steps(?:': |=)(\d+)[,})]"),),
            requires=("max_steps",),
        ),
        "timers": Line(
            "extra",
            tuple(f"• {timer}: " for timer in (*_TIMERS, *_OFFLOADS)),
            (
                *(Field(column, f" {timer}: #s") for timer, column in _TIMERS.items()),
                Field("offload_s", f" (?:{'|'.join(_OFFLOADS)}): #s", total=True),
            ),
        ),
        "rates": Line(
            "extra",
            ("- E2E (Tokens/sec", "Mean Total Tokens per Sample: ", "Floating Point Utilization: "),
            (
                Field("tokens_per_gpu_s", r"Tokens/sec/gpu\): #"),
                Field("tokens_per_s", r"Tokens/sec\): #"),
                Field("mean_total_len", r"per Sample: #"),
                Field("mfu", r"Utilization: #%", 0.01),
            ),
        ),
        "validation": Line(
            "pause",
            ("Total validation time: ",),
            (Field("validation_s", r"Total validation time: #s"),),
        ),
        "end": Line("end", ("has been reached, stopping training early",)),
    },
    records=_records,
)

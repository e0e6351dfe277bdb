"""Lines that several engines print alike."""

from meshwright.measure.dialect import Field, Line

SAVING = Line(
    "pause",
    (
        "aving checkpoint",
        "aved checkpoint",
        "aving a checkpoint",
        "aved a checkpoint",
        "aving the checkpoint",
        "aving model",
        "heckpoint saved",
    ),
)
"""A sign that a checkpoint was written, without its duration."""

DICT_VALUE = r"""['"]:\s*['"]?#"""
DICT_VALUE_ENDS = r"""[,}'"]"""

TRAINER_EVALUATION = Line(
    "pause",
    ("'eval_runtime'", '"eval_runtime"'),
    (Field("validation_s", f"eval_runtime{DICT_VALUE}"),),
    ends=DICT_VALUE_ENDS,
)

TRL_FIELDS = (
    Field("reward", f"'reward{DICT_VALUE}"),
    Field("reward", f'"reward{DICT_VALUE}'),
    Field("mean_response_len", f"completions/mean_length{DICT_VALUE}"),
    Field("mean_response_len", f"completion_length{DICT_VALUE}"),
    Field("min_response_len", f"completions/min_length{DICT_VALUE}"),
    Field("max_response_len", f"completions/max_length{DICT_VALUE}"),
    Field("clip_ratio", f"completions/clipped_ratio{DICT_VALUE}"),
    Field("clip_ratio", f"response_clip_ratio{DICT_VALUE}"),
    # It holds generation, scoring and the backward pass. TRL sends those to trackers only.
    Field("phases_s", f"'step_time{DICT_VALUE}"),
)
"""What the RL trainers of TRL and ms-swift add to the Trainer's loss dict."""

"""Our own engines: `[meshwright] {"step": 1, "step_s": 0.1, ...}`, which any script may print."""

from dataclasses import replace

from meshwright.measure.dialect import Dialect, Field, Line
from meshwright.measure.dialects.common import SAVING

MARK = "[meshwright] {"
_KEYS = ("step", "step_s", "global_batch", "tokens", "reward", "best", "reserved_bytes")
_DEVICE_KEYS = ("device_used_bytes", "device_total_bytes")
_RL_KEYS = (
    "generate_s", "logprob_s", "reference_s", "train_s", "sync_s", "reward_s",
    "critic_score_s", "critic_train_s", "max_response_len", "clip_ratio",
)  # fmt: skip
_COLUMNS = {key: key for key in (*_RL_KEYS, *_DEVICE_KEYS, "validation_s", "save_s")} | {
    "prompt_len": "mean_prompt_len",
    "response_len": "mean_response_len",
}
# Nested objects are skipped: each call has a peak of its own, and an evaluation its own loss.
_OUTERMOST = r"\] \{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?"
_EVALUATED = ('"eval_loss"', '"eval_reward"', '"eval_rows"')
_ONLY_EVALUATION = r'"step":\s*\d+,\s*"eval_(?!.*"(?:step_s|loss)")'
_NAME, _ENDS = r"[\w@./+-]+", r"\s*[,}]"

DIALECT = Dialect(
    "meshwright",
    {
        "step": Line(
            "step",
            (MARK,),
            (
                *(Field(key, rf'"{key}":\s*#') for key in _KEYS),
                *(Field(key, rf'{_OUTERMOST}"{key}":\s*#') for key in ("loss", "peak_bytes")),
                Field("loss", r'"(?:train|metrics)":\s*\{[^{}]*?"loss":\s*#'),
                Field("total_steps", r'"steps":\s*#'),
                Field("", r'"(\w+)":\s*#', columns=_COLUMNS),
            ),
            begins=rf"\[meshwright\] \{{(?!{_ONLY_EVALUATION})",
            ends=_ENDS,
            keep=True,
        ),
        "rewards": Line(
            "extra",
            ('"reward/', '"metric/'),
            (Field("", rf'"((?:reward|metric)/{_NAME})":\s*#', named=True),),
            ends=_ENDS,
        ),
        "evaluation": Line(
            "evaluation",
            _EVALUATED,
            (Field("step", r'"step":\s*#'), Field("", rf'"(eval_{_NAME})":\s*#', named=True)),
            begins=r"\[meshwright\] \{",
            ends=_ENDS,
        ),
        "validation": Line(
            "pause",
            _EVALUATED,
            (Field("validation_s", r'"validation_s":\s*#'),),
            begins=rf"\[meshwright\] \{{(?={_ONLY_EVALUATION})",
            ends=_ENDS,
            outside_timer=True,
        ),
        "saving": replace(SAVING, marks=(*SAVING.marks, "checkpoint of step ", "trained model: ")),
        "end": Line("end", ("the search ends early: ",)),
    },
)

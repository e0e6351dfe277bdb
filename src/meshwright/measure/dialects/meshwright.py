"""Our own engines: `[meshwright] {"step": 1, "step_s": 0.1, ...}`, which any script may print."""

from meshwright.measure.dialect import Dialect, Field, Line

MARK = "[meshwright] {"
_KEYS = ("step", "step_s", "loss", "global_batch", "tokens", "reward", "best", "reserved_bytes")

DIALECT = Dialect(
    "meshwright",
    {
        "step": Line(
            "step",
            (MARK,),
            (
                *(Field(key, rf'"{key}":\s*#') for key in _KEYS),
                # Skip nested objects: each call has a peak of its own.
                Field("peak_bytes", r'\] \{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?"peak_bytes":\s*#'),
                Field("total_steps", r'"steps":\s*#'),
            ),
            begins=r"\[meshwright\] \{",
            ends=r"\s*[,}]",
            keep=True,
        )
    },
)

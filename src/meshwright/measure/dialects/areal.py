"""AReaL: a line that ends the step, then a table of its figures. Also its forerunner, ReaLHF."""

from meshwright.measure.dialect import Dialect, Field, Line

_IS = r"\s+[^\s\d]+\s+#"  # The cell's border, in whatever bytes.

DIALECT = Dialect(
    "areal",
    {
        "step": Line(
            "step",
            (" Train step ",),
            (
                Field("step", r"Train step\s+#\s*/\s*\d+\s+done"),
                Field("total_steps", r"/\s*#\s+done"),
            ),
            begins=r"Epoch\s+\d+\s*/",
        ),
        "realhf": Line(
            "step",
            ("#End to end# execution time",),
            (Field("step", r"global step #\)"), Field("step_s", r"execution time: \*#\*s")),
            requires=("step", "step_s"),
        ),
        "table": Line(
            "extra",
            ("timeperf/", "task_reward/avg", "rollout/reward ", "loss/avg", "n_seqs ", "n_tokens "),
            (
                Field("phases_s", rf"timeperf/(?!e2e)\w+{_IS}", total=True),
                Field("reward", f"task_reward/avg{_IS}"),
                Field("reward", rf"(?<!\S)rollout/reward{_IS}"),
                Field("loss", rf"(?:actor_loss|sft/loss|(?<!\S)loss)/avg{_IS}"),
                Field("global_batch", rf"(?:actor|sft)/n_seqs{_IS}"),
                Field("tokens", rf"(?:actor|sft)/n_tokens{_IS}"),
            ),
        ),
    },
)

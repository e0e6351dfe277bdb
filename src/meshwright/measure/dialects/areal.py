"""AReaL: a line that ends the step, then a table of its figures. Also its forerunner, ReaLHF."""

from meshwright.measure.dialect import Dialect, Field, Line

_IS = r"\s+[^\s\d]+\s+#"  # The cell's border, in whatever bytes.
# None of these lies inside another. Generation runs ahead on GPUs of its own, so `rollout` times
# the trainer's wait for it.
_TIMERS = {
    "rollout": "wait_s",
    "recompute_logp": "logprob_s",
    "ref_logp": "reference_s",
    "critic_values": "critic_score_s",
    "critic_train_step": "critic_train_s",
    "train_step": "train_s",
    "update_weights": "sync_s",
    "eval": "validation_s",
    "save": "save_s",
    "checkpoint_for_recover": "save_s",
    **{
        f"{model}_{move}": "offload_s"
        for model in ("actor", "ref", "critic", "rollout")
        for move in ("onload", "offload")
    },
}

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
            (
                "timeperf/",
                "task_reward/avg",
                "rollout/reward ",
                "loss/avg",
                "n_seqs ",
                "n_tokens ",
                "_len/avg ",
                "prompt_len/max ",
            ),
            (
                Field("phases_s", rf"timeperf/(?!e2e)\w+(?<!__count){_IS}", total=True),
                Field("", rf"timeperf/(\w+){_IS}", columns=_TIMERS),
                Field("mean_prompt_len", f"actor/prompt_len/avg{_IS}"),
                Field("max_prompt_len", f"actor/prompt_len/max{_IS}"),
                Field("mean_total_len", f"actor/seq_len/avg{_IS}"),
                Field("reward", f"task_reward/avg{_IS}"),
                Field("reward", rf"(?<!\S)rollout/reward{_IS}"),
                Field("loss", rf"(?:actor_loss|sft/loss|(?<!\S)loss)/avg{_IS}"),
                Field("global_batch", rf"(?:actor|sft)/n_seqs{_IS}"),
                Field("tokens", rf"(?:actor|sft)/n_tokens{_IS}"),
            ),
        ),
    },
)

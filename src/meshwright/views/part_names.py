"""The words for the parts of an estimate's time and memory, and for an RL step's work."""

_NAMES = {
    "kv_cache": "KV cache",
    "logits": "logits and loss",
    "beyond_memory_share": "no room for one sequence in the memory share",
    "matmul": "matrix products",
    "launch": "kernel launches",
    "bubble": "pipeline bubble",
    "scoring_pass": "old log-probs",
    "imbalance": "waiting for uneven ranks",
    "stragglers": "waiting for the last rank",
}
_PHASES = {
    "generate_s": "rollout",
    "reward_s": "rewards",
    "logprob_s": "old log-probs",
    "reference_s": "reference log-probs",
    "critic_score_s": "critic's values",
    "train_s": "actor update",
    "critic_train_s": "critic update",
    "sync_s": "weight sync",
    "other_s": "advantages and metrics",
}
_TASKS = {
    "actor_generate": "rollout",
    "actor_score": "old log-probs",
    "actor_train": "actor update",
    "critic_score": "critic's values",
    "critic_train": "critic update",
    "reference_score": "reference log-probs",
    "reward_score": "reward model",
}


def part_name(part: str) -> str:
    return _NAMES.get(part, part.replace("_", " "))


def task_name(call: str) -> str:
    """Return what users know a call as. One of a user's own flow keeps its name."""
    return _TASKS.get(call, call)


def phase_name(phase: str) -> str:
    """Return the words for a phase of a planned RL step, such as `generate_s`."""
    return _PHASES.get(phase, phase)

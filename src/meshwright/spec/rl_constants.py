"""The fitted constants of an RL step. Each is a factor on one term of its time, with the prior 1.

Stored profiles name the constants, so keep their names.
"""

from typing import NamedTuple

PHASES = (
    *("generate_s", "reward_s", "logprob_s", "reference_s", "critic_score_s", "train_s"),
    *("critic_train_s", "sync_s", "other_s"),
)
"""The phases of an RL step, in their order."""


class FactorSpreads(NamedTuple):
    """How far a fit may move a factor in each scope, as standard deviations of its logarithm."""

    all: float = 0
    engine: float = 0
    backend: float = 0
    """FSDP or Megatron for a trainer, and the inference server for a rollout."""
    user: float = 0
    """One cluster with its software: a profile, or a source of the published runs."""
    device: float = 0
    model: float = 0
    """As `user` is, but for models of one shape."""


RL_CONSTANTS = {
    # A trainer's passes, over the same passes in pretraining.
    "rl_arithmetic": FactorSpreads(0.1, user=0.2, device=0.15),
    "rl_elementwise": FactorSpreads(0.3, backend=0.2, user=0.3),
    "rl_communication": FactorSpreads(0.3, user=0.6),
    "rl_experts": FactorSpreads(0.7, user=0.5),
    "rl_all_to_all": FactorSpreads(0.3, user=0.6),
    "rl_expert_loop": FactorSpreads(0.7),
    "rl_step_imbalance": FactorSpreads(0.4, user=0.5),
    "rl_pass_imbalance": FactorSpreads(0.4, user=0.5),
    "rl_pipeline": FactorSpreads(0.6),
    "rl_launch": FactorSpreads(0.4),
    "rl_layer_host": FactorSpreads(0.7, backend=0.3),
    "rl_update": FactorSpreads(0.7),
    "rl_entropy": FactorSpreads(0.5, 0.5, user=0.8),
    # Handing the batch from the driver to the workers, and back.
    "rl_batch": FactorSpreads(0.4, 0.7, user=0.6),
    # Moving weights between a GPU and its host.
    "rl_streaming": FactorSpreads(0.5),
    "rl_sleep": FactorSpreads(0.7, user=0.5),
    # Giving the inference servers the new weights.
    "rl_sync_fixed": FactorSpreads(0.5, 0.5, user=0.3),
    "rl_sync_bytes": FactorSpreads(0.5, 0.3, 0.3),
    "rl_broadcast": FactorSpreads(0.4),
    "rl_sync_tensors": FactorSpreads(0.7),
    "rl_sync_sleep": FactorSpreads(0.7, backend=0.5),
    # A rollout, over the same requests to a server that does nothing else.
    "rl_decoding": FactorSpreads(0.15, user=0.15, device=0.15),
    "rl_decoding_launch": FactorSpreads(0.3, user=0.5),
    "rl_sampling": FactorSpreads(0.5, user=0.8),
    "rl_eager": FactorSpreads(0.4, user=0.5),
    "rl_stragglers": FactorSpreads(0.3, user=0.5),
    "rl_decoding_network": FactorSpreads(0.4, user=0.6),
    "rl_requests": FactorSpreads(0.5, 0.5),
    # The driver's own work: advantages, metrics and logging.
    "rl_driver": FactorSpreads(0.5, 0.5),
    # Whole phases and the speed of the hosts, which only a profile moves.
    "rl_host": FactorSpreads(user=0.25),
    "rl_time": FactorSpreads(user=0.1, model=0.07),
    **{
        f"rl_{phase.removesuffix('_s')}_time": FactorSpreads(user=0.06, model=0.05)
        for phase in PHASES
    },
    "rl_sync_time": FactorSpreads(user=0.25, model=0.25),
    "rl_other_time": FactorSpreads(user=0.7),
}
HOST_BOUND = frozenset(
    (
        *("rl_launch", "rl_layer_host", "rl_expert_loop", "rl_update", "rl_batch", "rl_driver"),
        *("rl_sync_fixed", "rl_sync_tensors", "rl_sampling", "rl_eager", "rl_requests"),
    )
)
"""The constants of time spent in Python, all of which a slow or crowded host lengthens."""

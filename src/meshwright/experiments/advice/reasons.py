"""Why a change helps, in a few words."""

from typing import Any

_BY_DIRECTION = {
    "tp": ("less tensor-parallel traffic", "spreads weights and activations over more GPUs"),
    "pp": ("a smaller pipeline bubble", "fewer layers on each GPU, and less data-parallel traffic"),
    "vpp": ("fewer activations in flight", "interleaved stages shrink the pipeline bubble"),
    "cp": ("less traffic between the parts of a sequence", "spreads each sequence over more GPUs"),
    "ep": ("less all-to-all traffic", "fewer experts on each GPU"),
    "zero": ("less gathering and reducing", "shards more of the model's state"),
    "micro_batch": ("smaller passes keep fewer activations", "larger passes use the GPUs better"),
    "token_budget": ("smaller passes keep fewer activations", "fuller passes use the GPUs better"),
    "fsdp_group": ("gathers weights among fewer GPUs", "shards the model over more GPUs"),
    "recompute": ("recomputes less, since there is room", "recomputes activations to save memory"),
    "rollout_gpus": ("more GPUs for the trainer", "more GPUs for the rollout"),
    "offload_optimizer": ("the optimizer fits on the GPUs", "keeps the optimizer in host memory"),
    "offload_parameters": ("the weights fit on the GPUs", "keeps the weights in host memory"),
    "offload_trainer": (
        "the trainer can stay on the GPUs",
        "frees the trainer's memory for the rollout",
    ),
    "rollout tp": (
        "more servers, with less traffic in each",
        "each token's weights are read by more GPUs",
    ),
    "rollout memory_percent": (
        "leaves the trainer more memory",
        "more room for the servers' weights and KV cache",
    ),
    "rollout micro_batch": ("fewer sequences compete for the cache", "runs more sequences at once"),
}
_SWITCHED_ON = {
    "sequence_parallel": "splits the activations between tp's layers too",
    "tp_overlap": "hides tensor-parallel traffic behind arithmetic",
    "dp_overlap": "hides data-parallel traffic behind arithmetic",
    "compile": "fuses the layers' small kernels",
    "fused_loss": "never holds all logits",
    "packing": "computes no padding",
    "cuda_graphs": "decodes from CUDA graphs",
}
_BATCH_WORDS = ("batch", "accumulation", "steps_per_generation", "train_step")


def reason_for(key: str, old: Any, new: Any, generates: bool) -> str:
    """Return why a knob is turned. Its values must be comparable, the larger after the smaller."""
    if key == "token_budget" and not old:
        return "fills each pass by its tokens, without padding"
    if key in _SWITCHED_ON:
        return _SWITCHED_ON[key]
    return _BY_DIRECTION[f"rollout {key}" if generates else key][bool(new > old)]


def reason_for_following(name: str) -> str:
    """Return why a setting changes that is no knob itself."""
    return (
        "keeps the batch as it is"
        if any(w in name for w in _BATCH_WORDS)
        else "goes with the changes above"
    )

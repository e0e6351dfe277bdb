"""How each RL engine runs a step, as far as time and memory go. These are facts of its source."""

from dataclasses import dataclass, replace
from typing import Literal

from meshwright.cost.frameworks import framework_key
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call


@dataclass(frozen=True)
class RLTraits:
    """The defaults describe a typical engine, for plans that name none."""

    name: str = ""
    sharded_trainer: str = "fsdp"
    """The key in `FRAMEWORKS` of the trainer at ZeRO 3."""
    trainer: str = "megatron"
    """The same below ZeRO 3."""
    server: str = "vllm"
    sleeps_when_colocated: bool = False
    """A trainer that shares its GPUs with the rollout always waits in host memory."""
    sleep_phase: str = "sync_s"
    """The timer under which the engine counts moving a trainer to the host and back."""
    reference: Literal["resident", "streamed", "swapped", "own_process"] = "resident"
    """Where the reference's weights wait: on the GPU; on the host, from where FSDP fetches each
    layer for each pass; on the host, to be copied over the actor's; or in a second process, whose
    allocator keeps its peak."""
    shares_lora_reference: bool = False
    """Under LoRA, the reference is the actor with its adapters off."""
    pads_to_caps: bool = False
    """Without packing, every sequence is computed at the prompt's and the response's caps."""
    padded_batches: bool = True
    """The driver holds the batch as tensors that are padded to the longest allowed sequence."""
    bf16_gradients: bool = False
    """Megatron sums gradients in bf16 unless the job says otherwise."""
    takes_first_finished: bool = True
    """An asynchronous trainer takes whichever samples finish first, not those of a given step."""


RL_ENGINES = {
    traits.name: traits
    for traits in (
        RLTraits(sharded_trainer="", trainer="", server=""),
        RLTraits(
            "verl",
            sleep_phase="train_s",
            reference="streamed",
            shares_lora_reference=True,
            pads_to_caps=True,
        ),
        RLTraits(
            "slime",
            server="sglang",
            sleeps_when_colocated=True,
            reference="swapped",
            padded_batches=False,
        ),
        RLTraits("areal", server="sglang", reference="own_process"),
        RLTraits(
            "nemo-rl",
            sleeps_when_colocated=True,
            reference="swapped",
            bf16_gradients=True,
            takes_first_finished=False,
        ),
    )
}


SERVERS = ("vllm", "sglang", "tensorrt-llm")


def engine_name(framework: str) -> str:
    """Return the RL engine's name in a framework such as `verl` or `verl+sglang`."""
    return framework.lower().partition("+")[0].replace("_", "-")


def rl_traits(framework: str, call: Call, cluster: Cluster) -> RLTraits | None:
    """Return the traits of the RL engine that runs a call, or None if no such engine does.

    The built-in engines and TRL run a step in one process for each GPU, and have none of its costs.
    """
    name = engine_name(framework)
    if not call.in_rl_step or (not name and cluster.device.vendor == "cpu"):
        return None
    traits, server = RL_ENGINES.get(name), framework_key(framework, "generate")
    return replace(traits, server=server) if traits and server in SERVERS else traits


def is_colocated(call: Call) -> bool:
    """Whether the rollout shares the trainer's GPUs, as it does unless the job says otherwise."""
    return call.regime in (None, "colocated")

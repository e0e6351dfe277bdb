"""A rollout: generation as an RL engine drives it, with oversampling, tools and rewards."""

from dataclasses import replace
from math import ceil

from meshwright.cost.columns import Num
from meshwright.cost.layouts import Layouts
from meshwright.cost.results import Estimates, Term
from meshwright.cost.rl.engines import RLTraits
from meshwright.cost.rl.trainer import PlainEstimator
from meshwright.cost.rl.transfers import batch_seconds
from meshwright.spec.flow import Call
from meshwright.spec.regimes import ASYNCHRONOUS

REQUEST_S = 1e-3
"""The driver's time for one response: sending the request, decoding the text, padding it."""
EAGER_SAMPLING = 0.5
"""What keeping the ranks of a tp group in step adds to the host's time for each sequence."""
LORA_LAUNCHES = 3
"""What adapters add to a step's launches: two Triton kernels and a cleared buffer for each of a
layer's four products, which are dearer to launch than the layer's own thirteen kernels."""
OVERLAPPING_BATCH = 0.5
"""With weights updated in flight, NeMo RL starts a batch at every update, beside the tail of the
batch that it trains on next. That one is taken to go on for half of the step."""
ROLLOUT_S = 1.0
"""Starting and ending a rollout, whatever its size."""

_CONSTANTS = {
    "sampling": "rl_sampling",
    "launch": "rl_decoding_launch",
    "stragglers": "rl_stragglers",
    **dict.fromkeys(("tensor_parallel", "expert_parallel"), "rl_decoding_network"),
}


def staleness_of(call: Call) -> float:
    """Return the steps by which a job's rollout may run ahead of its trainer."""
    if call.regime == "async":
        return 1 if call.staleness is None else call.staleness
    return int(call.regime == "one-step-off")


def has_partial_rollout(call: Call) -> bool:
    if call.regime == "async":
        return call.partial_rollout is not False and staleness_of(call) > 0
    return bool(call.partial_rollout)


def rollout_estimate(
    call: Call, x: Layouts, engine: RLTraits, server: str, plain: PlainEstimator
) -> Estimates:
    """Return the cost of one step's samples. The terms have no fitted factor yet."""
    requests = ceil(call.global_batch * call.oversample)
    batches, in_flight = 1.0, 0
    if call.regime in ASYNCHRONOUS and not engine.takes_first_finished:
        # Each step waits for its own longest response, but the batches ahead share that wait.
        batches = max(staleness_of(call), 1) + OVERLAPPING_BATCH * (
            call.partial_rollout is not False
        )
    elif has_partial_rollout(call):
        # The bound counts prompts, and a prompt keeps its place until its longest response ends.
        lengths = call.response_lengths
        running = lengths.mean / lengths.longest(call.samples_per_prompt)
        in_flight = ceil(requests * (1 + staleness_of(call)) * running)
        if call.regime != "async":
            # The rollout stops once enough have finished, and the others go on in the next step.
            requests = call.global_batch
    served = replace(call, global_batch=ceil(requests * batches), in_flight=in_flight)
    found = plain(served, x, server)
    terms = [
        Term("generate_s", part, constant, server, seconds / batches)
        for part, constant, seconds in _server_parts(call, x, found)
    ]
    handling = {
        "rl_requests": ROLLOUT_S + requests * call.turns * REQUEST_S,
        "rl_batch": batch_seconds(call, engine) * requests / call.global_batch,
    }
    terms += [Term("generate_s", "batch_transfer", name, "", s) for name, s in handling.items()]
    tools_s = _tool_seconds(call, requests, in_flight) / batches
    terms.append(Term("generate_s", "tools", "", "", tools_s))
    terms.append(Term("reward_s", "rewards", "", "", call.reward_s))
    return replace(found, terms=tuple(terms))


def _server_parts(call: Call, x: Layouts, found: Estimates) -> list[tuple[str, str, Num]]:
    """Return the parts of the server's time, each with the name of its factor."""
    parts = dict(found.time_parts)
    if not call.cuda_graphs:
        parts["sampling"] = parts["sampling"] * (1 + EAGER_SAMPLING * (x.tp > 1))
    if call.lora_rank:
        parts["launch"] = parts["launch"] * (1 + LORA_LAUNCHES)
    constants = _CONSTANTS if call.cuda_graphs else _CONSTANTS | {"launch": "rl_eager"}
    return [(part, constants.get(part, "rl_decoding"), s) for part, s in parts.items()]


def _tool_seconds(call: Call, requests: int, in_flight: int) -> float:
    """Return the time that tools add to a rollout. Responses wait for their tools side by side.

    The last response to end is a long one, with as many more turns as it has more tokens.
    """
    mean_s = (call.turns - 1) * call.tool_s
    if in_flight:
        return mean_s * requests / in_flight
    lengths = call.response_lengths
    return mean_s * lengths.longest(requests) / lengths.mean if mean_s else 0.0

"""What the external RL engines share: one group of training processes, and inference servers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from meshwright.cost.layouts import Ints, Layouts
from meshwright.engines.shared import megatron_options, rules
from meshwright.engines.shared.table import CallKey, find_call, note, training_call
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.layout import Layout
from meshwright.spec.rules import Rule
from meshwright.spec.space import Group, Space

GENERATOR: CallKey = ("actor", "generate")
REFERENCE: CallKey = ("reference", "inference")
REWARD: CallKey = ("reward", "inference")
CRITIC: CallKey = ("critic", "train")
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
NO_REWARD_MODEL = note("Rewards come from a function, so the plan has no reward model.")
VLLM_PASS_HOLDS_SEQUENCES = Rule(
    lambda call, _, x: call.kind != "generate" or x.micro_batch <= call.max_num_batched_tokens,
    lambda call, _, x: (
        f"vLLM cannot run {x.micro_batch} sequences in passes of {call.max_num_batched_tokens} "
        "tokens (max_num_batched_tokens)"
    ),
)


class RLCalls:
    """The calls of a built-in RL flow, grouped by the processes that an engine runs them in."""

    def __init__(self, engine: str, flow: Flow) -> None:
        self.engine, self.flow = engine, flow
        self.actor, self.critic = training_call(flow), find_call(flow, CRITIC)
        self.reference, self.reward = find_call(flow, REFERENCE), find_call(flow, REWARD)
        # The names of the calls that run in the training processes, then in each kind of server.
        self.trainers = tuple(call.name for call in flow.calls if not is_served(call))
        self.generators = tuple(call.name for call in flow.calls if call.kind == "generate")
        self.scorers = tuple(call.name for call in flow.calls if call.weights == "reward")

    @property
    def generator(self) -> Call:
        return self.flow.call(self.generators[0])

    def other_shapes(self, *calls: Call | None) -> Iterator[rules.Conflict]:
        """Yield a conflict for each model that is built as the actor is, and has another shape."""
        actor = self.actor.model
        for call in filter(None, calls):
            if replace(call.model, name=actor.name, source=actor.source) != actor:
                what = f"run a {call.weights} ({call.model.name}) of another shape than the actor"
                yield what, f"Use {actor.name} for both."

    def space(
        self,
        arrangements: Sequence[tuple[Group, ...]],
        trainer_rules: Sequence[Rule],
        server_rules: Sequence[Rule] = (),
        node_rule: Rule = rules.EQUAL_NODES,
        *,
        interleaves: bool = False,
    ) -> Space:
        """Return the space with the engine's own rules, and those that all RL engines have.

        `interleaves` says whether its export can give a training call a vpp.
        """
        server_rules = (*_server_rules(self.engine), *server_rules)
        no_vpp = rules.when(
            lambda call, _: not interleaves or call.kind != "train",
            rules.only(self.engine, "vpp", 1),
        )
        trainer_rules = (*no_vpp, *trainer_rules)
        if self.actor.dispatcher == "deepep":
            megatron_only = rules.only(f"{self.engine} with DeepEP", "zero", 0, 1)
            trainer_rules += rules.for_kind("train", megatron_only, *megatron_options.RULES)
        groups = (self.trainers, self.generators, self.scorers)
        return Space(
            rules=(
                node_rule,
                *rules.when(lambda call, _: is_served(call), *server_rules),
                *rules.when(lambda call, _: not is_served(call), *trainer_rules),
            ),
            arrangements=tuple(dict.fromkeys(tuple(filter(None, way)) for way in arrangements)),
            same_degrees=tuple(group for group in groups if len(group) > 1),
            sequential=not self.flow.asynchronous,
            plans_token_budget=not self.actor.logprob_micro_batch,
        )


def is_served(call: Call) -> bool:
    """Return whether vLLM or SGLang runs the call."""
    return call.kind == "generate" or call.weights == "reward"


def without_reward_model(job: Job) -> Job:
    """Drop the built-in flow's reward model, unless the user names one or pins its call."""
    pinned = any(name in job.pins for name in ("reward_score", "sample_score", "greedy_score"))
    if pinned or "reward" in job.models or "reward" in job.without:
        return job
    return replace(job, without=(*job.without, "reward"))


def server_gpus(x: Layout | Layouts) -> Ints:
    """Return the GPUs of one server. Experts wider than tp join several replicas into one."""
    return np.asarray(np.maximum(x.tp, x.ep) * x.pp)


def _server_rules(engine: str) -> tuple[Rule, ...]:
    server = f"{engine}'s inference server"
    return (
        rules.only(server, "zero", 0),
        rules.only(server, "cp", 1),
        rules.tp_divides(
            "the MLP's width", lambda call: [*rules.mlp_widths(call), call.model.expert_ffn]
        ),
        Rule(
            lambda _, __, x: (x.ep == 1) | ((x.ep % x.tp == 0) & (x.pp == 1)),
            lambda _, __, x: f"{server} needs ep {x.ep} to be a multiple of tp {x.tp}, with pp 1",
        ),
        Rule(
            lambda _, cluster, x: (
                (x.gpus <= cluster.gpus_per_node)
                | (cluster.gpus_per_node % server_gpus(x) == 0)
                | (server_gpus(x) % cluster.gpus_per_node == 0)
            ),
            lambda _, cluster, x: (
                f"servers of {server_gpus(x)} GPUs do not tile nodes of {cluster.gpus_per_node}"
            ),
        ),
    )

"""What the outside RL engines share: one trainer's process group, and servers that generate."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from meshwright.base.units import GIB
from meshwright.engines import limits
from meshwright.engines.planned import Planned
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.layout import Ints, Layout, Layouts
from meshwright.spec.rules import Rule
from meshwright.spec.space import Group

# A server's own needs, such as its CUDA graphs, count against the share that it is given.
_SERVER_BYTES = 2 * GIB
# The rest of a GPU goes to the processes' contexts and communicators.
_MOST = 0.92


@dataclass(frozen=True)
class Cast:
    """Who plays which part in a built-in RL flow."""

    flow: Flow

    def _of(self, weights: str, kind: str) -> tuple[Call, ...]:
        return tuple(c for c in self.flow.calls if (c.weights, c.kind) == (weights, kind))

    def _first(self, weights: str, kind: str) -> Call | None:
        return next(iter(self._of(weights, kind)), None)

    @property
    def actor(self) -> Call:
        return self._of("actor", "train")[0]

    @property
    def generate(self) -> Call:
        return self._of("actor", "generate")[0]

    @property
    def reference(self) -> Call | None:
        return self._first("reference", "inference")

    @property
    def reward(self) -> Call | None:
        return self._first("reward", "inference")

    @property
    def critic(self) -> Call | None:
        return self._first("critic", "train")

    @property
    def trainers(self) -> Group:
        """The calls that run in the training processes, which have one set of degrees."""
        return tuple(call.name for call in self.flow.calls if not is_served(call))

    @property
    def generators(self) -> Group:
        return tuple(call.name for call in self._of("actor", "generate"))

    @property
    def scorers(self) -> Group:
        return tuple(call.name for call in self._of("reward", "inference"))

    @property
    def asynchronous(self) -> bool:
        return self.flow.name.startswith("async-")

    @property
    def prompts(self) -> int:
        return self.actor.global_batch // self.flow.samples_per_prompt

    @property
    def prompt_len(self) -> int:
        return self.generate.seq_len - self.generate.response_len

    def check_copy(self, engine: str, call: Call | None) -> None:
        """Refuse a model that the engine builds from the actor's description, if it differs."""
        actor = self.actor.model
        if call and replace(call.model, name=actor.name, source=actor.source) != actor:
            raise limits.cannot(
                engine,
                f"run a {call.weights} ({call.model.name}) of another shape than the actor",
                f"Use {actor.name} for both.",
            )

    def check_no_reward_model(self, engine: str) -> None:
        if self.reward:
            raise limits.cannot(
                engine,
                f"run a reward model ({self.reward.model.name}): its rewards come from a function",
                "Plan without `reward`, and serve the model from a role of its own.",
            )


def is_served(call: Call) -> bool:
    """Whether vLLM or SGLang runs the call."""
    return call.kind == "generate" or call.weights == "reward"


def without_reward_model(job: Job) -> Job:
    """Drop the built-in flow's reward model, unless the user asked for one."""
    if "reward" in job.models or "reward" in job.without:
        return job
    return replace(job, without=(*job.without, "reward"))


def server_gpus(x: Layout | Layouts) -> Ints:
    """Return the GPUs of one server. Experts wider than tp join several replicas into one."""
    return np.asarray(np.maximum(x.tp, x.ep) * x.pp)


def server_rules(engine: str) -> tuple[Rule, ...]:
    server = f"{engine}'s inference server"
    return limits.when(
        lambda call, _: is_served(call),
        limits.only(server, "zero", 0),
        limits.only(server, "cp", 1),
        limits.tp_divides(
            "the MLP's width", lambda call: [*limits.mlp_widths(call), call.model.expert_ffn]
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


def trainer_rules(engine: str, *rules: Rule) -> tuple[Rule, ...]:
    """Return `rules` for the calls of the training processes, with what they all need."""
    return limits.when(lambda call, _: not is_served(call), limits.only(engine, "vpp", 1), *rules)


def memory_share(planned: Planned, call: Call) -> float:
    """Return the share of a GPU for a server's weights and KV cache.

    That is its planned need or, if more, what the calls that alternate with it take and give back.
    """
    own = planned.plan.calls[call.name]
    others = [p for p in planned.plan.calls.values() if p is not own and p.span == own.span]
    active = max([own.active_bytes + _SERVER_BYTES, *(p.active_bytes for p in others)])
    memory = planned.cluster.device.memory_bytes
    free = _MOST * memory - sum(p.static_bytes for p in others)
    return max(ceil(100 * min(own.static_bytes + active, free) / memory), 1) / 100

"""verl: Hydra overrides for its PPO trainers, over FSDP2 (zero 3) or Megatron (zero 0 and 1)."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from meshwright.cost.layouts import Layouts
from meshwright.engines.external import megatron
from meshwright.engines.external.verl import reading, rows
from meshwright.engines.external.verl.reading import MODEL, REWARD_MODEL, ROLLOUT
from meshwright.engines.interface import Command, Role, SettingError, Settings
from meshwright.engines.rl_exporter import RLExporter, job_regime
from meshwright.engines.shared import rl, rules
from meshwright.engines.shared.rl import RLCalls
from meshwright.engines.shared.rules import Conflict
from meshwright.engines.shared.syntax import Values
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call, Flow
from meshwright.spec.job import Job
from meshwright.spec.rules import Rule
from meshwright.spec.space import Space

_USUAL_PROGRAM = "verl.trainer.main_ppo"
_PROGRAMS = {
    "one-step-off": "verl.experimental.one_step_off_policy.main_ppo",
    "async": "verl.experimental.fully_async_policy.fully_async_main",
}
_FSDP = "verl with zero 3"
_TRAINER_RULES = (
    rules.only("verl", "zero", 0, 1, 3),
    *rules.when(
        lambda _, x: x.zero == 3,
        *(rules.only(_FSDP, key, 1) for key in ("tp", "pp", "ep")),
        rules.recomputes(_FSDP, "none", "full"),
        rules.ULYSSES_DIVIDES_HEADS,
        Rule(
            lambda call, _, x: call.global_batch % x.gpus == 0,
            lambda call, _, x: f"the batch of {call.global_batch} is no multiple of {x.gpus} GPUs",
        ),
    ),
    *rules.when(
        lambda _, x: x.zero < 3, *megatron.RULES, rules.only("verl's Megatron", "fsdp_group", 0)
    ),
    Rule(
        lambda _, __, x: (x.fsdp_group != 1) & (x.fsdp_group < x.gpus),
        lambda _, __, x: f"verl's fsdp_group must be above 1 and below the {x.gpus} GPUs",
    ),
    # The scoring passes inherit vpp, and only a token budget gives them a multiple of pp passes.
    *rules.when(
        lambda call, _: not call.token_budget, rules.only("verl without a token budget", "vpp", 1)
    ),
    *rules.offload_needs_zero("verl", 1, 3),
    *rules.when(
        lambda call, _: call.offload_activations,
        rules.only("verl with offloaded activations", "zero", 3),
    ),
    *rules.when(lambda call, _: call.packing is False, rules.only("verl with padding", "cp", 1)),
    Rule(
        lambda call, _, x: call.global_batch % (x.dp * x.micro_batch) == 0,
        lambda call, _, x: (
            f"the batch of {call.global_batch} is no multiple of dp {x.dp} x "
            f"micro_batch {x.micro_batch}"
        ),
    ),
)


def _fills_nodes_evenly(call: Call, cluster: Cluster, x: Layouts) -> Any:
    """Return whether a call takes part of one node, whole nodes, or the same part of every node."""
    usual = rules.EQUAL_NODES.holds(call, cluster, x)
    if call.weights == "reward" or cluster.gpus % cluster.gpus_per_node:
        return usual
    even_share = (x.gpus % cluster.nodes == 0) & (x.gpus % cluster.gpus_per_node > 0)
    together = rl.server_gpus(x) if call.kind == "generate" else x.tp
    return (usual & ~even_share) | (even_share & ((x.gpus // cluster.nodes) % together == 0))


_EVEN_NODES = Rule(
    _fills_nodes_evenly,
    lambda _, cluster, x: (
        f"{x.gpus} GPUs are neither whole nodes of {cluster.gpus_per_node}, nor an equal part of "
        f"each of the {cluster.nodes} that holds whole tp groups and servers"
    ),
)


class Verl(RLExporter):
    name = dialect = framework = "verl"
    version = "0.9"
    flows = ("grpo", "ppo", "remax", "async-grpo", "async-ppo")
    regimes = ("colocated", "one-step-off", "async")
    table = rows.TABLE
    hybrid_sharding = True
    engine_defaults: ClassVar = reading.DEFAULTS
    unpriced_switches: ClassVar = reading.UNPRICED_SWITCHES
    unpriced_counts: ClassVar = reading.UNPRICED_COUNTS
    budget_switch = reading.DYNAMIC_BATCH
    budget_settings = (
        reading.TOKEN_BUDGET,
        *(f"{section}.log_prob_max_token_len_per_gpu" for section in (ROLLOUT, reading.REF)),
    )
    model_settings: ClassVar = {
        "actor": (f"{MODEL}.path",),
        "critic": ("critic.model.path",),
        "reward": (f"{REWARD_MODEL}.model_path",),
    }

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        given = self.by_name(settings)
        scored = given.get(f"{REWARD_MODEL}.enable", given.get(f"{REWARD_MODEL}.model_path"))
        if scored and "reward" not in job.without:
            job = replace(job, models={"reward": job.model, **job.models})
        job = super().prepare(job)
        if given.get(reading.DYNAMIC_BATCH) and not job.token_budget:
            job = replace(job, token_budget=self.count(given, reading.TOKEN_BUDGET))
        if job.recompute_logprobs is None and job_regime(job) == "async":
            job = replace(job, recompute_logprobs=False)
        return job

    def implied(self, given: Values) -> Values:
        batches = {reading.SYNC_EVERY: 1} if reading.BATCHES_PER_UPDATE in given else {}
        return super().implied(given) | batches

    def conflicts(self, calls: RLCalls, cluster: Cluster) -> Iterator[Conflict]:
        yield from super().conflicts(calls, cluster)
        yield from calls.other_shapes(calls.reference)
        flow, actor = calls.flow, calls.actor
        if flow.prompts % actor.minibatches:
            yield (
                f"cut {flow.prompts} prompts into {actor.minibatches} minibatches",
                "It keeps a prompt's samples together, so the minibatches must divide the prompts.",
            )
        if actor.partial_rollout and flow.name == "remax":
            yield "interrupt responses in ReMax", "Leave out partial_rollout."
        if calls.generator.oversample > 1 and flow.name not in ("grpo", "ppo"):
            yield f"oversample in {flow.name}", "Only its colocated GRPO and PPO filter prompts."
        if calls.generator.oversample > 1 and calls.reward:
            yield "oversample with a reward model", "It filters prompts by a reward function."

    def narrow(self, flow: Flow, cluster: Cluster) -> Space:
        calls = RLCalls(self.name, flow)
        trainers, generators, scorers = calls.trainers, calls.generators, calls.scorers
        servers = [rules.only("verl's inference server", "pp", 1), rl.VLLM_PASS_HOLDS_SEQUENCES]
        # Actor and critic would need the same vpp, since they share Megatron's parallel state.
        own = [rules.only("verl with a critic", "vpp", 1)] if calls.critic else []
        own += _TRAINER_RULES
        if flow.asynchronous:
            node_rule = rules.EQUAL_NODES if scorers else _EVEN_NODES
            apart = [(trainers, generators, scorers)]
            return calls.space(apart, own, servers, node_rule, interleaves=True)
        shared = [(trainers + generators + scorers, (), ()), (trainers + generators, scorers, ())]
        return calls.space(shared, own, servers, interleaves=True)

    def total_gpus(self, values: Values) -> tuple[int, int]:
        each = self.count(values, "trainer.n_gpus_per_node")
        pools = [(self.count(values, "trainer.nnodes"), each)]
        entry = reading.entry_point(values)
        if entry not in ("sync", "colocate_async"):
            section = ROLLOUT if entry == "separate_async" else "rollout"
            nodes = self.count(values, f"{section}.nnodes")
            pools.append((nodes, self.count(values, f"{section}.n_gpus_per_node", each)))
        if all(values.get(f"{REWARD_MODEL}.{key}") for key in ("enable", "enable_resource_pool")):
            nodes = self.count(values, f"{REWARD_MODEL}.nnodes")
            pools.append((nodes, self.count(values, f"{REWARD_MODEL}.n_gpus_per_node")))
        counts, sizes = zip(*pools, strict=True)
        share_nodes = len(set(counts)) == 1 and sum(sizes) <= 8
        gpus = sum(count * size for count, size in pools)
        return gpus, sum(sizes) if share_nodes else max(sizes)

    def program(self, flow: Flow) -> tuple[str, ...]:
        return ("python3", "-m", _PROGRAMS.get(flow.regime or "", _USUAL_PROGRAM))

    def command(self, role: Role) -> Command:
        flow = role.plan.flow if role.plan else None
        if flow and flow.asynchronous and _USUAL_PROGRAM in role.run:
            message = f"the {flow.regime} regime is not run by {_USUAL_PROGRAM}"
            remedy = f"Leave `run` out, or start {self.program(flow)[-1]}."
            raise SettingError(("run",), message, remedy=remedy)
        return super().command(role)

    def key(self, name: str) -> str:
        name = name.lstrip("+")
        for old, new in reading.RENAMED.items():
            if name == old or name.startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    def spell(self, values: Values, folder: Path) -> tuple[list[str], dict[str, str]]:
        """Write each setting under today's name, with any `+` that it has."""
        if reading.SYNC_EVERY in values:
            values[reading.PROMPTS] = 0  # Its steps follow from that setting, and it insists on 0.
        pluses = {name: name[: len(name) - len(name.lstrip("+"))] for name in values}
        return super().spell({pluses[n] + self.key(n): v for n, v in values.items()}, folder)


ENGINE = Verl()

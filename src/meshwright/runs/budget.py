"""A whole run from one plan: its throughput, days, GPU hours, money, checkpoints and goodput."""

from dataclasses import asdict, dataclass
from math import ceil, inf
from typing import Any

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.units import DAY_S
from meshwright.cost.goodput import checkpoint_interval, expected_run_s, usual_checkpoint_s
from meshwright.cost.utilisation import flops_per_token, share_of_peak
from meshwright.spec.placement import Plan

LLAMA_3_FAILURE_RATE = 0.47
"""Per 1,000 GPU days. Meta reports 419 unplanned interruptions in 54 days on 16,384 H100s."""
USUAL_RESTART_S = 600.0
LARGEST = 10**18


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How long a run is, in `tokens` or in `steps`, and the conditions under which it runs."""

    tokens: float | None = None
    """The tokens to train on, without padding."""
    steps: int | None = None
    """The plan's iterations."""
    price: float | None = None
    """The price of one GPU for one hour."""
    failure_rate: float = LLAMA_3_FAILURE_RATE
    """Failures that stop the job, per 1,000 GPU days."""
    checkpoint_s: float | None = None
    """How long training stops for a checkpoint. By default it follows from the model's size."""
    restart_s: float = USUAL_RESTART_S
    """From a failure until training runs again."""

    def __post_init__(self) -> None:
        if (self.tokens is None) == (self.steps is None):
            raise InputError("a run's length is in tokens or in steps", remedy="Give one of them.")
        for name, value in vars(self).items():
            least = 1 if name in ("tokens", "steps") else 0
            if value is None and name not in ("failure_rate", "restart_s"):
                continue
            if not (isinstance(value, int | float) and least <= value <= LARGEST):
                remedy = f"Give a number from {least} to {LARGEST:.0e}."
                raise InputError(f"{name} is {value!r}", remedy=remedy)


@dataclass(frozen=True)
class Forecast:
    """The expected course of a run. `total_s` and what follows from it include lost time."""

    steps: int
    tokens: int | None
    total_s: float
    total_range_s: tuple[float, float] | None
    """`total_s` at the two ends of the plan's likely range."""
    training_s: float
    """The steps alone, without checkpoints and failures."""
    gpu_hours: float
    money: float | None
    goodput: float
    """`training_s` as a share of `total_s`."""
    checkpoint_interval_steps: int
    checkpoint_interval_s: float
    checkpoint_s: float
    restart_s: float
    failure_rate: float
    expected_failures: float

    @property
    def days(self) -> float:
        return self.total_s / DAY_S

    def as_json(self) -> dict[str, Any]:
        """Return the keys that a budget adds to a plan's document."""
        return {"total_s": self.total_s, "budget": {"days": self.days, **asdict(self)}}


@dataclass(frozen=True)
class Throughput:
    """A plan's speed in trained tokens, over the GPUs that it uses."""

    tokens_per_s: float
    tokens_per_gpu_s: float
    mfu: float | None
    """The model FLOPs of all calls, as a share of the bf16 peak. A CPU has none."""


def tokens_per_step(plan: Plan) -> int | None:
    """Return the tokens that an iteration trains on. A plan from a cost table does not know."""
    if not plan.flow:
        return None
    call = next((c for c in plan.flow.calls if c.kind == "train"), plan.flow.calls[0])
    return call.global_batch * call.mean_tokens


def throughput(plan: Plan) -> Throughput | None:
    """Return a plan's tokens per second and MFU, or None for the plan of a bare cost table."""
    tokens = tokens_per_step(plan)
    if not (tokens and plan.flow and plan.cluster and plan.iteration_s):
        return None
    flops = sum(
        call.global_batch * call.mean_tokens * flops_per_token(call, call.mean_tokens)
        for call in plan.flow.calls
    )
    gpu_s = plan.iteration_s * plan.used_gpus
    mfu = share_of_peak(flops / gpu_s, plan.cluster.device)
    return Throughput(tokens / plan.iteration_s, tokens / gpu_s, mfu)


def speed_as_json(plan: Plan) -> dict[str, Any]:
    """Return the keys on throughput and the likely range that `mw plan --json` adds to a plan."""
    speed = throughput(plan)
    likely = plan.time_range and plan.time_range.around(plan.iteration_s)
    return {"iteration_range_s": likely, **(asdict(speed) if speed else {})}


def forecast_run(plan: Plan, budget: Budget) -> Forecast:
    """Return how long a run of this plan takes, what it costs, and how often to checkpoint."""
    per_step = tokens_per_step(plan)
    if budget.steps:
        steps = ceil(budget.steps)
    elif budget.tokens and per_step:
        steps = -(-ceil(budget.tokens) // per_step)
    else:
        raise InputError("a cost table does not say how many tokens it has", remedy="Give steps.")
    checkpoint_s = budget.checkpoint_s
    if checkpoint_s is None:
        known = plan.flow and plan.cluster and usual_checkpoint_s(plan.flow, plan.cluster)
        checkpoint_s = known or 0.0
    failures_per_s = budget.failure_rate / 1000 / DAY_S * plan.used_gpus
    mtbf_s = 1 / failures_per_s if failures_per_s else inf
    step_s = max(plan.iteration_s, 1e-6)

    def run_s(step_s: float) -> float:
        interval = checkpoint_interval(steps, step_s, checkpoint_s, mtbf_s)
        total_s = expected_run_s(steps, interval, step_s, checkpoint_s, budget.restart_s, mtbf_s)
        if total_s == inf:
            raise MeshwrightError(
                f"at {budget.failure_rate:g} failures per 1,000 GPU days, the run never ends",
                remedy="Check the failure rate, and the times of a checkpoint and of a restart.",
            )
        return total_s

    total_s, total_range_s = run_s(step_s), None
    if plan.time_range:
        quick_s, slow_s = plan.time_range.around(step_s)
        total_range_s = run_s(quick_s), run_s(slow_s)
    interval = checkpoint_interval(steps, step_s, checkpoint_s, mtbf_s)
    gpu_hours = total_s * plan.gpus / 3600
    return Forecast(
        steps=steps,
        tokens=per_step and steps * per_step,
        total_s=total_s,
        total_range_s=total_range_s,
        training_s=steps * step_s,
        gpu_hours=gpu_hours,
        money=None if budget.price is None else gpu_hours * budget.price,
        goodput=min(steps * step_s / total_s, 1.0),
        checkpoint_interval_steps=interval,
        checkpoint_interval_s=interval * step_s,
        checkpoint_s=checkpoint_s,
        restart_s=budget.restart_s,
        failure_rate=budget.failure_rate,
        expected_failures=total_s * failures_per_s,
    )

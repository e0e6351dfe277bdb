"""An RL step as text: its regime, its phases, and what the other regimes would gain."""

from collections.abc import Sequence

from meshwright.base.units import format_seconds
from meshwright.cost.rl.engines import RL_ENGINES
from meshwright.cost.rl.regimes import ROLLOUT_PHASES
from meshwright.cost.rl.trainer import sleeps
from meshwright.cost.rl_step import actor_of
from meshwright.runs.other_regimes import OtherRegime, planned_flow, regime_as_json
from meshwright.spec.placement import Plan
from meshwright.spec.regimes import ASYNCHRONOUS
from meshwright.views.part_names import phase_name
from meshwright.views.table import Table, counted, share_rows

_REGIMES = {
    "colocated": "Colocated and synchronous",
    "split": "Split and synchronous",
    "one-step-off": "One step off-policy",
    "async": "Fully asynchronous",
}


def regime_sentences(plan: Plan) -> list[str]:
    """Return how the job shares its GPUs, and how its trainer is set up."""
    own, flow = regime_as_json(plan), planned_flow(plan)
    name, actor = _REGIMES[own["regime"]], actor_of(flow)
    if own["regime"] == "async":
        name += f" (staleness {own['staleness']:g})"
    if own["partial_rollout"]:
        name += ", with partial rollout"
    trainer, rollout = own["trainer_gpus"], own["rollout_gpus"]
    if own["regime"] == "colocated":
        shared = counted(max(trainer, rollout), "GPU")
        lines = [f"{name}: rollout and training take turns on {shared}."]
    else:
        when = "at the same time" if own["regime"] in ASYNCHRONOUS else "in turn"
        split = f"training on {counted(trainer, 'GPU')} and the rollout on {rollout:,}"
        lines = [f"{name}: {split}, {when}."]
    facts = []
    engine = RL_ENGINES.get(plan.engine, RL_ENGINES[""])
    if engine.name:
        facts.append(f"is {'FSDP' if plan.calls[actor.name].layout.zero == 3 else 'Megatron'}")
    if actor.token_budget:
        facts.append(f"packs up to {actor.token_budget:,} tokens per GPU into a micro-batch")
    elif actor.packing is False:
        facts.append("pads its sequences")
    if sleeps(actor, engine):
        facts.append("waits in host memory while it is idle")
    if facts:
        listed = " and ".join(filter(None, [", ".join(facts[:-1]), facts[-1]]))
        lines.append(f"The trainer {listed}.")
    return lines


def phases_table(plan: Plan) -> Table:
    phases = {phase: seconds for phase, seconds in plan.phases.items() if seconds}
    rows = share_rows(phases, phase_name, format_seconds, plan.iteration_s)
    return Table(("phase", "time", "of the step"), rows)


def bottleneck_sentence(plan: Plan) -> str:
    """Return which phase or, where the two overlap, which side limits the step."""
    phases = plan.phases
    if planned_flow(plan).regime not in ASYNCHRONOUS:
        longest = max(phases, key=phases.__getitem__)
        return f"The longest phase is the {phase_name(longest)}."
    rollout_s = sum(phases.get(phase, 0) for phase in ROLLOUT_PHASES)
    trainer_s = sum(phases.values()) - rollout_s - phases.get("sync_s", 0)
    limit = "rollout" if rollout_s > trainer_s else "trainer"
    return (
        f"The rollout ({format_seconds(rollout_s)}) runs beside the trainer's phases "
        f"({format_seconds(trainer_s)}), so the {limit} limits the step."
    )


def regimes_table(others: Sequence[OtherRegime]) -> Table:
    rows = []
    for other in others:
        if not (other.plan and other.speedup):
            reason = other.refusal.partition(": ")[0]
            rows.append([f"--regime {other.regime}", "", "", "", reason])
            continue
        own = regime_as_json(other.plan)
        shared = other.regime == "colocated"
        split = "shared" if shared else f"{own['trainer_gpus']} + {own['rollout_gpus']}"
        scoring = other.plan.used_gpus - own["trainer_gpus"] - own["rollout_gpus"]
        if not shared and scoring > 0:
            split += f" (+ {scoring} for rewards)"
        gain = f"{other.speedup:.2f}x"
        note = "the same algorithm"
        if other.changes_algorithm:
            stale = f"staleness {own['staleness']:g}" if own["staleness"] else "on-policy"
            note = f"changes the algorithm: {stale}"
            note += ", partial rollout" if own["partial_rollout"] else ""
        step = format_seconds(other.plan.iteration_s)
        rows.append([f"--regime {other.regime}", split, step, gain, note])
    return Table(("other regime", "trainer + rollout GPUs", "step", "speed", ""), rows)


def rl_estimate_text(plan: Plan) -> str:
    """Return the regime, the phases and the time of a whole RL step."""
    step = f"A step takes {format_seconds(plan.iteration_s)}"
    if plan.time_range:
        low, high = map(format_seconds, plan.time_range.around(plan.iteration_s))
        step += f", and likely {low} to {high}"
    sentences = f"{step}. {bottleneck_sentence(plan)}"
    return "\n\n".join(("\n".join(regime_sentences(plan)), phases_table(plan).text(), sentences))

"""An RL job's regime: whether rollout and training share GPUs, and whether they overlap in time."""

from collections.abc import Sequence

from meshwright.base.errors import InputError
from meshwright.spec.declaration import JobError, options_of
from meshwright.spec.options import CallOptions, Regime, RLOptions

SYNCHRONOUS: tuple[Regime, ...] = ("colocated", "split")
ASYNCHRONOUS: tuple[Regime, ...] = ("one-step-off", "async")
REGIMES = (*SYNCHRONOUS, *ASYNCHRONOUS)


def stated_regime(options: CallOptions, asynchronous_flow: bool) -> Regime | None:
    """Return the regime that a job names or implies. None leaves a synchronous one to be chosen."""
    if options.regime:
        return options.regime
    if options.staleness not in (None, 0, 1):
        return "async"
    if asynchronous_flow or options.staleness:
        return "async" if options.partial_rollout else "one-step-off"
    return "split" if options.rollout_gpus else None


def usual_flow(flows: Sequence[str], regime: str | None, staleness: float | None) -> str:
    """Return the first of an engine's flows that suits the regime which a job asks for."""
    is_synchronous = regime in SYNCHRONOUS or (regime is None and staleness == 0)
    suited = (flow for flow in flows if not (is_synchronous and flow.startswith("async-")))
    return next(suited, "train")


def check_regime(options: CallOptions, flow: str, gpus: int) -> None:
    """Raise JobError for options of a regime that contradict each other or the flow."""
    asynchronous_flow = flow.startswith("async-")
    regime, staleness = stated_regime(options, asynchronous_flow), options.staleness
    if regime in SYNCHRONOUS and asynchronous_flow:
        message = f"the {flow} flow is asynchronous, and the {regime} regime is not"
        raise JobError(("plan", "regime"), message, remedy=f"Use the flow {flow[6:]}.")
    wanted = {"colocated": 0, "split": 0, "one-step-off": 1}.get(regime or "colocated")
    if staleness is not None and wanted not in (None, staleness):
        message = f"staleness is {staleness:g}, and in the {regime} regime it is {wanted}"
        raise JobError(("plan", "staleness"), message, remedy="Use the regime async.")
    if options.partial_rollout and regime == "one-step-off":
        message = "the one-step-off regime finishes every response, so it has no partial rollout"
        raise JobError(("plan", "partial_rollout"), message, remedy="Use the regime async.")
    if regime == "colocated" and options.rollout_gpus:
        message = "rollout_gpus is set, and a colocated rollout runs on the trainer's GPUs"
        raise JobError(("plan", "rollout_gpus"), message, remedy="Leave one out.")
    if options.rollout_gpus >= gpus:
        message = f"rollout_gpus is {options.rollout_gpus}, which leaves none of {gpus} to train"
        raise JobError(("plan", "rollout_gpus"), message)
    if options.tool_s and options.turns <= 1:
        message = "tool_s is set, and a response of one turn calls no tool"
        raise JobError(("plan", "tool_s"), message, remedy="Give the mean number of turns too.")


def refuse_rl_options(options: RLOptions, flow: str) -> None:
    """Raise JobError for an option of an RL step, in a flow that has no such step."""
    for each in options_of(RLOptions):
        if (value := getattr(options, each.name)) and value != each.default:
            message = f"{each.name} is set, but the {flow} flow does not both generate and train"
            raise JobError(("plan", each.name), message, remedy="Name an RL flow, such as grpo.")


def lacking_regime(engine: str, regime: Regime, regimes: Sequence[Regime]) -> InputError:
    """Return the error for a regime that an engine cannot run."""
    remedy = f"It runs {', '.join(regimes)}." if regimes else "Leave the regime out."
    if regime == "split":
        remedy += " Unless you name a regime, rollout_gpus means split."
    return JobError(("plan", "regime"), f"{engine} has no {regime} regime", remedy=remedy)

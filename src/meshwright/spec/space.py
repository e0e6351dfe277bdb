"""The planner's search space: the layouts and placements that an engine can execute."""

from dataclasses import dataclass

from meshwright.spec.options import Regime
from meshwright.spec.rules import POSSIBLE, Rule

Group = tuple[str, ...]
"""Names of calls."""


@dataclass(frozen=True)
class Space:
    """The layouts and placements that an engine can run. The default restricts nothing."""

    engine: str = ""
    framework: str = ""
    """The framework whose traits and constants the cost model uses; empty for generic ones."""
    rules: tuple[Rule, ...] = ()
    """Every call's layout obeys these, besides the rules that bind all engines."""
    arrangements: tuple[tuple[Group, ...], ...] = ()
    """The placements to choose from; none means any.

    An arrangement puts every call in one group. The calls of a group share one span exactly,
    and the groups' spans follow each other from GPU 0, in the order written.
    """
    same_degrees: tuple[Group, ...] = ()
    """Groups of calls that share one copy of a model. A group's calls have the same GPUs and the
    same dp, tp, pp, cp and ep, and either all use ZeRO 3 or none does."""
    sequential: bool = False
    """Whether the engine runs one call at a time, in the flow's order, even on separate GPUs."""
    barrier: bool = False
    """Whether an iteration ends on all GPUs before the next begins."""
    regimes: tuple[Regime, ...] = ()
    """The regimes in which the engine runs an RL step."""
    plans_token_budget: bool = False
    """Whether an RL job that gives no token budget and pins no micro-batch gets the best budget."""
    may_offload_trainer: bool = False
    """Whether the planner may let an RL job's trainers wait in host memory."""
    coarse_splits: bool = False
    """Whether a large cluster is split between trainer and rollout in large steps only."""
    partial_recompute: bool = False
    """Whether full recomputation can be limited to some layers."""
    ends_in_split: bool = False
    """Whether the embedding and the loss can each be a pipeline chunk without layers."""

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        """The rules that bind all engines, and this engine's."""
        if self.partial_recompute or not self.engine:
            return (*POSSIBLE, *self.rules)
        all_layers = Rule(
            lambda _, __, x: x.recompute_layers == 0,
            lambda *_: f"{self.engine} recomputes all layers or none, so takes no recompute_layers",
        )
        return (*POSSIBLE, all_layers, *self.rules)

    hybrid_sharding: bool = False
    """Whether to try layouts with an `fsdp_group`. A space that names no engine always does."""
    settings_digest: str = ""
    """Identifies the user's settings from which some rules were made, for the cache of plans."""

"""What is known of a job while its settings are read, and the arithmetic between those facts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from meshwright.engines.reading.partial import NotKnownError, PartialCall
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import Formula
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import Option, options_of
from meshwright.spec.flow import Call, Flow
from meshwright.spec.layout import Pin
from meshwright.spec.options import Batch, JobOptions

JOB = ""
"""The owner of the facts that hold for the whole job."""
UNKNOWN = object()
"""The outcome of a formula that needs more than is known."""
JOB_KEYS = {each.name: each for each in (*options_of(JobOptions), *options_of(Batch))}
PIN_KEYS = {f"layout.{each.name}": each for each in options_of(Pin)}
PIN_KEYS["first_gpu"] = PIN_KEYS.pop("layout.first_gpu")
_JOB_QUANTITIES = {
    "flow.prompts": "global_batch",
    "flow.samples_per_prompt": "samples_per_prompt",
    "prompt_len": "prompt_len",
}
_MOST_BRANCHED = 4
"""The most unknown quantities over whose values one formula is evaluated."""


class Slot(NamedTuple):
    """A key of the job, such as `seq_len`, or a quantity of one call, such as `layout.tp`."""

    owner: str
    name: str

    @property
    def option(self) -> Option | None:
        return (JOB_KEYS if self.owner == JOB else PIN_KEYS).get(self.name)

    def __str__(self) -> str:
        return self.name.removeprefix("layout.")


class Fact(NamedTuple):
    """The values that a slot can still have, and where that knowledge comes from."""

    values: tuple[Any, ...]
    settings: tuple[str, ...] = ()
    """The names of the engine's settings."""
    stated: tuple[str, ...] = ()
    """What the job itself says, in words."""


class Contradiction(Exception):
    """Facts that cannot all hold."""

    def __init__(self, *facts: Fact, rule: str = "") -> None:
        joined = derived_fact((), facts)
        self.settings, self.stated, self.rule = joined.settings, joined.stated, rule


def derived_fact(values: Iterable[Any], sources: Sequence[Fact]) -> Fact:
    """Return a fact that follows from others."""
    settings = dict.fromkeys(name for fact in sources for name in fact.settings)
    stated = dict.fromkeys(text for fact in sources for text in fact.stated)
    return Fact(tuple(values), tuple(settings), tuple(stated))


class Facts:
    """The facts about one flow. `flow` gives only its structure, and none of its sizes."""

    def __init__(self, flow: Flow, cluster: Cluster, given: Values) -> None:
        self.flow, self.cluster, self.given = flow, cluster, given
        self.known: dict[Slot, Fact] = {}

    def slot(self, call: Call, quantity: str) -> Slot | None:
        """Return where a call's quantity is kept, or None for an option that passes the call by."""
        if quantity in _JOB_QUANTITIES:
            return Slot(JOB, _JOB_QUANTITIES[quantity])
        section, _, name = quantity.partition(".")
        if section != "call" or name not in JOB_KEYS or name == "global_batch":
            return Slot(call.name, quantity)
        trained = call.kind == "train" or call.weights_from is not None
        if name == "offload" and trained:
            return Slot(JOB, "offload_optimizer") if call.kind == "train" else None
        option = JOB_KEYS[name]
        applies = call.kind in option.kinds and (trained or not option.trained_models_only)
        return Slot(JOB, name) if applies else None

    def value(self, slot: Slot) -> Any:
        """Return a slot's value, or `UNKNOWN` while it can have several."""
        fact = self.known.get(slot)
        return fact.values[0] if fact and len(fact.values) == 1 else UNKNOWN

    def possible(self, slot: Slot) -> Sequence[Any]:
        """Return the values that a slot can have, or none if they are too many to list."""
        if slot in self.known:
            return self.known[slot].values
        option = slot.option
        if option is None or isinstance(option.default, tuple):
            return ()
        if option.value_type is bool:
            return (False, True)
        if option.value_type is int and option.most - option.least < 4:
            return range(int(option.least), int(option.most) + 1)
        return option.choices

    def learn(self, slot: Slot, fact: Fact) -> bool:
        """Narrow a slot's values, and return whether that changed them."""
        before = self.known.get(slot)
        if before is None:
            self.known[slot] = fact
            return True
        both = [value for value in before.values if value in fact.values]
        if not both:
            raise Contradiction(fact, before)
        if len(both) < len(before.values):
            self.known[slot] = derived_fact(both, [fact, before])
        return len(both) < len(before.values)

    def outcomes(
        self, call: Call, formula: Formula, supposed: Mapping[Slot, Any] | None = None
    ) -> Iterator[tuple[Mapping[Slot, Any], Any]]:
        """Yield a formula's result for each value of the quantities that it needs and we lack."""
        supposed = supposed or {}
        try:
            result = formula(self._partial(call, supposed))
        except NotKnownError as lack:
            slot = self.slot(lack.call, lack.quantity) if lack.call else None
            values = self.possible(slot) if slot and len(supposed) < _MOST_BRANCHED else ()
            if slot and values:
                for value in values:
                    yield from self.outcomes(call, formula, {**supposed, slot: value})
                return
            result = UNKNOWN
        except KeyError:  # A supposed value is one that the engine has no name for.
            result = UNKNOWN
        yield supposed, result

    def evaluate(self, call: Call, formula: Formula) -> Any:
        """Return a formula's result, or `UNKNOWN` if that depends on what is not known."""
        first, *others = (result for _, result in self.outcomes(call, formula))
        return first if all(other == first for other in others) else UNKNOWN

    def _partial(self, call: Call, supposed: Mapping[Slot, Any]) -> PartialCall:
        def lookup(owner: Call, quantity: str) -> Any:
            slot = self.slot(owner, quantity)
            if slot is None:
                return JOB_KEYS[quantity.removeprefix("call.")].default
            value = supposed.get(slot, self.value(slot))
            if value is UNKNOWN:
                raise NotKnownError(owner, quantity)
            return value

        derived = {
            slot.name: fact.values[0]
            for slot, fact in self.known.items()
            if slot.owner == call.name and "." not in slot.name and len(fact.values) == 1
        }
        return PartialCall(lookup, self.flow, self.cluster, call, self.given, derived)

    def sequences_per_sample(self, call: Call) -> int:
        """Return the sequences that a training call takes for each sample: 2 in DPO, else 1."""
        return call.global_batch // (self.flow.prompts * self.flow.samples_per_prompt)

    def do_arithmetic(self) -> bool:
        """Work out the sizes that follow from others, and return whether there were any."""
        found = self._add_lengths()
        for call in self.flow.calls:
            degrees = ("layout.dp", "layout.tp", "layout.pp", "layout.cp")
            found |= self.balance(call, ("layout.gpus",), degrees, "GPUs = dp x tp x pp x cp")
            rule = "GPUs = nodes x GPUs per node"
            found |= self.balance(call, ("layout.gpus",), ("nodes", "gpus_per_node"), rule)
            if call.kind != "train":
                continue
            passes = ("micro_batches", "layout.micro_batch", "layout.dp")
            rule = "a step's batch = accumulation steps x micro-batch x dp"
            # Under a token budget, ranks need not have the same number of sequences.
            if self.value(Slot(JOB, "token_budget")) in (UNKNOWN, 0):
                found |= self.balance(call, ("step_batch",), passes, rule)
            each = self.sequences_per_sample(call)
            steps = ("step_batch", "call.minibatches")
            samples = ("flow.prompts", "flow.samples_per_prompt")
            rule = "a step's batch x minibatches = global_batch x samples_per_prompt"
            found |= self.balance(call, steps, samples, rule, each)
            if Slot(call.name, "step_prompts") in self.known:
                steps = ("step_prompts", "call.minibatches")
                rule = "a step's prompts x minibatches = global_batch"
                found |= self.balance(call, steps, ("flow.prompts",), rule)
            if Slot(call.name, "micro_batch_pairs") in self.known:
                pairs, rule = ("micro_batch_pairs",), "a pair is 2 sequences"
                found |= self.balance(call, ("layout.micro_batch",), pairs, rule, 2)
        return found

    def balance(
        self, call: Call, left: Sequence[str], right: Sequence[str], rule: str, times: int = 1
    ) -> bool:
        """Solve `product of left = product of right x times` if it has one unknown, or check it."""
        sides = [[s for name in side if (s := self.slot(call, name))] for side in (left, right)]
        lacking = [slot for side in sides for slot in side if self.value(slot) is UNKNOWN]
        if len(lacking) > 1:
            return False
        known = [[self.known[slot] for slot in side if slot not in lacking] for side in sides]
        ours, theirs = (prod(fact.values[0] for fact in side) for side in known)
        theirs *= times
        if lacking and lacking[0] in sides[1]:
            ours, theirs = theirs, ours
        sources = [*known[0], *known[1]]
        if lacking and theirs % ours == 0:
            return self.learn(lacking[0], derived_fact([theirs // ours], sources))
        # Where no setting is involved, the planner gives the better explanation.
        if (lacking or ours != theirs) and any(fact.settings for fact in sources):
            raise Contradiction(*sources, rule=rule)
        return False

    def _add_lengths(self) -> bool:
        parts = [self.known.get(Slot(JOB, name)) for name in ("prompt_len", "response_len")]
        known = [fact for fact in parts if fact]
        total = derived_fact([sum(fact.values[0] for fact in known)], known)
        if len(known) < 2 or not total.settings:
            return False
        return self.learn(Slot(JOB, "seq_len"), total)

"""The time and memory of a job under many positions of its knobs at once.

A state has one number for each knob: 0 leaves it as it is, and n takes its n-th choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshwright.cost.columns import Floats
from meshwright.cost.estimate import CHUNK_ROWS, estimate
from meshwright.cost.host_memory import on_fullest_node, usable_host_bytes
from meshwright.cost.layouts import Ints, Layouts, Mask, allowed, as_numbers
from meshwright.cost.switches import Switches
from meshwright.engines.knobs.base import EngineKnobs, Knob
from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.experiments.advice.anchor import WHOLE_STEP, Anchor, step_seconds
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.declaration import options_of
from meshwright.spec.flow import Call, Flow
from meshwright.spec.flows import build_flow
from meshwright.spec.layout import LAYOUT_KEYS
from meshwright.spec.options import JobOptions
from meshwright.spec.placement import Placement
from meshwright.spec.rl_constants import PHASES
from meshwright.spec.rules import POSSIBLE, Rule

COLUMN_KEYS = (*LAYOUT_KEYS, "token_budget", "rollout_gpus")
"""The keys that may differ between the rows of one estimate. Each option takes an estimate."""
_SWITCHES = {each.name for each in options_of(Switches)}
_KINDS = {each.name: each.kinds for each in options_of(JobOptions)}
_KINDS |= dict.fromkeys(("offload_optimizer", *_SWITCHES), ("train",))
_STATIC, _ACTIVE, _HOST = range(len(PHASES), len(PHASES) + 3)
_ROUNDING_BYTES = 2**20


@dataclass(frozen=True)
class Priced:
    """The figures of some states. A state that the engine would refuse takes infinitely long."""

    states: Ints
    step_s: Floats
    excess_bytes: Floats
    """By how much the calls exceed the memory that advice may fill, summed over them."""
    host_excess_bytes: Floats
    peak_bytes: Floats
    load_bytes: Floats
    """The sum of the calls' peaks, which tells apart states that are alike in their fullest."""

    def take(self, rows: Ints | Mask) -> "Priced":
        return Priced(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "Priced") -> "Priced":
        return Priced(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def changes(self) -> Ints:
        return np.asarray(np.count_nonzero(self.states, axis=1))


class KnobPricer:
    """Prices states. Each call is estimated once for each position of the knobs that affect it."""

    def __init__(
        self, user_job: UserJob, engine: EngineKnobs, knobs: Sequence[Knob], anchor: Anchor
    ) -> None:
        self.user_job, self.engine, self.knobs, self.anchor = user_job, engine, knobs, anchor
        self.now, self.cluster = engine.now.plan, engine.cluster
        self.is_rl = bool(self.now.phases)
        self._flows: dict[tuple[tuple[str, Any], ...], Flow] = {}
        self._figures: dict[str, dict[int, Floats]] = {name: {} for name in self.now.calls}
        radices = [1, *(len(knob.choices) + 1 for knob in knobs)]
        self._weights = np.cumprod(radices[:-1]).astype(np.int64)
        rules = (*POSSIBLE, *engine.rules())
        self._rules = {call.name: self._obeyed(rules, call) for call in engine.flow.calls}
        self._peaks: dict[str, float] = {}
        self._host_limit = float(usable_host_bytes(self.cluster))

    def _obeyed(self, rules: Sequence[Rule], call: Call) -> list[Rule]:
        """Return the rules that the job obeys now. Its release or fork must lack the others."""
        one = Layouts.of([self.now.calls[call.name].layout])
        return [rule for rule in rules if np.all(rule.holds(call, self.cluster, one))]

    def codes(self, states: Ints) -> Ints:
        """Return one number for each state."""
        return np.asarray(states @ self._weights)

    def _sets(self, knob: Knob, key: str, call: Call) -> bool:
        if key in LAYOUT_KEYS:
            return call.name in knob.calls
        return key == "rollout_gpus" or call.kind in _KINDS[key]

    def _affecting(self, call: Call, columns: bool) -> Mask:
        """Return which knobs set columns of a call, or else which set its options."""
        return np.array(
            [
                any(
                    (key in COLUMN_KEYS) == columns and self._sets(knob, key, call)
                    for key in knob.choices[0]
                )
                for knob in self.knobs
            ],
            np.bool_,
        )

    def options(self, state: Ints) -> dict[str, Any]:
        """Return the options and switches that a state sets."""
        choices = (
            knob.choices[n - 1] for knob, n in zip(self.knobs, state.tolist(), strict=True) if n
        )
        return {key: v for choice in choices for key, v in choice.items() if key not in COLUMN_KEYS}

    def _flow(self, options: Mapping[str, Any]) -> Flow:
        own = tuple(sorted((key, v) for key, v in options.items() if key not in _SWITCHES))
        if own not in self._flows:
            flow = build_flow(replace(self.user_job.job, **dict(own))) if own else self.engine.flow
            regime = flow.regime or self.engine.flow.regime
            self._flows[own] = flow.with_options(regime=regime) if self.is_rl else flow
        return self._flows[own]

    def _columns(self, call: Call, states: Ints) -> tuple[Layouts, Ints, Ints, Mask]:
        """Return a call's layouts, token budgets and first GPUs, and which of them can be."""
        placed = self.now.calls[call.name]
        now = as_numbers(vars(placed.layout)) | {
            "token_budget": call.token_budget,
            "rollout_gpus": 0,
        }
        columns = {key: np.full(len(states), value) for key, value in now.items()}
        for index, knob in enumerate(self.knobs):
            for key in knob.choices[0].keys() & columns.keys():
                if self._sets(knob, key, call):
                    values = np.array([0, *(as_numbers({key: c[key]})[key] for c in knob.choices)])
                    columns[key] = np.where(
                        states[:, index], values[states[:, index]], columns[key]
                    )
        budget, rollout = columns.pop("token_budget"), columns.pop("rollout_gpus")
        trainer, generates = self.cluster.gpus - rollout, call.kind == "generate"
        gpus = np.where(rollout, rollout if generates else trainer, placed.layout.gpus)
        first = np.where(rollout, trainer if generates else 0, placed.first_gpu)
        dp, rest = np.divmod(gpus, columns["tp"] * columns["pp"] * columns["cp"])
        columns["dp"] = np.maximum(dp, 1)
        if call.kind == "inference":
            columns["zero"] = 3 * (columns["zero"] == 3)
        if not self.engine.accumulates:
            columns["micro_batch"] = np.maximum(call.global_batch // columns["dp"], 1)
        columns["micro_batch"] = np.where(budget, 1, columns["micro_batch"])
        # A job whose own budget is below its longest sequence has data that is shorter.
        longest = min(call.seq_len, call.token_budget * placed.layout.cp or call.seq_len)
        valid = (rest == 0) & ((budget == 0) | (budget * columns["cp"] >= longest))
        return Layouts(**columns), budget, first, valid

    def _estimate(self, name: str, states: Ints) -> Floats:
        """Return a call's phases and memory, for states that agree in its options."""
        options = self.options(states[0])
        call = self._flow(options).call(name)
        x, budget, _, valid = self._columns(call, states)
        is_packed = bool(budget.any())
        valid &= allowed(
            self._rules[name],
            replace(call, token_budget=call.seq_len if is_packed else 0),
            self.cluster,
            x,
        )
        figures = np.full((len(states), _HOST + 1), np.inf)
        if is_packed:
            call, x = (
                replace(call, token_budget=1, micro_batch_in_tokens=True),
                replace(x, micro_batch=budget),
            )
        request = self.user_job.request
        how: dict[str, Any] = {
            "profile": request.profile,
            "framework": request.prepared()[1].framework,
        }
        rows = np.flatnonzero(valid)
        for start in range(0, len(rows), CHUNK_ROWS):
            some = x.take(chunk := rows[start : start + CHUNK_ROWS])
            switches = {**self.user_job.switches, **self.engine.switches(some)}
            switches |= {key: int(value) for key, value in options.items() if key in _SWITCHES}
            found = estimate(call, self.cluster, some, switches=switches, **how)
            for index, phase in enumerate(PHASES):
                whole_s = found.time_s if phase == WHOLE_STEP else 0
                figures[chunk, index] = found.phase_s(phase) if self.is_rl else whole_s
            factor = 1 if call.kind == "generate" else self.anchor.memory_factor
            figures[chunk, _STATIC] = factor * found.static_bytes
            figures[chunk, _ACTIVE] = factor * found.active_bytes
            figures[chunk, _HOST] = on_fullest_node(self.cluster, some.gpus, found.host_bytes)
        return figures

    def _call_figures(self, call: Call, states: Ints) -> Floats:
        by_option, known = self._affecting(call, False), self._figures[call.name]
        states = states * (by_option | self._affecting(call, True))
        codes, first, position = np.unique(
            self.codes(states), return_index=True, return_inverse=True
        )
        is_new = np.array([code not in known for code in codes.tolist()])
        new = states[first[is_new]]
        groups = 2 * self.codes(new * by_option) + (self._columns(call, new)[1] > 0)
        for group in np.unique(groups).tolist():
            own = groups == group
            known.update(
                zip(codes[is_new][own].tolist(), self._estimate(call.name, new[own]), strict=True)
            )
        return np.array([known[code] for code in codes.tolist()])[position]

    def price(self, states: Ints) -> Priced:
        """Return the figures of those states that the engine would start.

        The first call must be for the job as it is. All states must have one regime.
        """
        calls = self.engine.flow.calls
        figures = {}
        for call in sorted(calls, key=lambda call: call is not self.engine.actor):
            found = self._call_figures(call, states)
            figures[call.name], valid = found, np.isfinite(found[:, 0])
            states, figures = states[valid], {name: each[valid] for name, each in figures.items()}
            if not len(states):
                return Priced(states, *np.zeros((5, 0)))
        total = sum(figures.values())
        phases = self.anchor.phases(dict(zip(PHASES, np.transpose(total), strict=False)))
        step_s = np.asarray(step_seconds(self._flow(self.options(states[0])), phases))
        return Priced(states, step_s, *self._memory(states, figures))

    def _memory(self, states: Ints, figures: Mapping[str, Floats]) -> tuple[Floats, ...]:
        calls, limit = self.engine.flow.calls, self.now.memory_limit
        placed = {call.name: self._columns(call, states) for call in calls}
        excess, host_excess, peaks = np.zeros(len(states)), np.zeros(len(states)), []
        is_first = not self._peaks
        runs = self.anchor.ran or (self.now.verdict != "does_not_fit" and not self.anchor.ran_out)
        for call in calls:
            first = placed[call.name][2]
            shared = {
                name: (start <= first) & (first < start + x.gpus)
                for name, (x, _, start, _) in placed.items()
            }
            kept, on_host = (
                sum(here * figures[name][:, part] for name, here in shared.items())
                for part in (_STATIC, _HOST)
            )
            peaks.append(peak := kept + figures[call.name][:, _ACTIVE])
            if is_first:
                self._peaks[call.name] = peak[0] + _ROUNDING_BYTES
                self._host_limit = max(self._host_limit, runs * np.max(on_host) + _ROUNDING_BYTES)
            # What runs now may stay as tight as it is, in the same layout.
            stays = runs & ~(states * self._affecting(call, True)).any(axis=1)
            # No published run gives the memory of an RL engine's trainer, so it keeps more free.
            more_bytes = limit.margin_bytes if self.is_rl and call.kind != "generate" else 0
            room = np.maximum(limit.most_fitting_bytes - more_bytes, stays * self._peaks[call.name])
            excess += np.maximum(peak - room, 0)
            host_excess += np.maximum(on_host - self._host_limit, 0)
        return excess + host_excess, host_excess, np.max(peaks, axis=0), np.sum(peaks, axis=0)

    def layouts(self, call: str, states: Ints) -> Layouts:
        return self._columns(self.engine.flow.call(call), states)[0]

    def planned(self, state: Ints) -> CheckedPlan:
        """Return the flow and the placements of one state, without their costs."""
        calls, placements = [], {}
        for call in self._flow(self.options(state)).calls:
            x, budget, first, _ = self._columns(call, state[None])
            calls.append(replace(call, token_budget=int(budget[0])))
            placements[call.name] = Placement(int(first[0]), x.row(0))
        flow = replace(self._flow(self.options(state)), calls=tuple(calls))
        return CheckedPlan(replace(self.now, calls=placements, flow=flow), flow, self.cluster)

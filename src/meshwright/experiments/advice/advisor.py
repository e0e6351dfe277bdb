"""Choosing the advice for a job that has been read: what to change, and what more could be done."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from meshwright.base.errors import MeshwrightError
from meshwright.cost.constants import likely_error, shipped
from meshwright.cost.layouts import Ints
from meshwright.engines.importers.importer import find_importer
from meshwright.engines.knobs import find_knobs
from meshwright.engines.knobs.base import Alternative, EngineKnobs, Knob, constant
from meshwright.engines.knobs.rl import RolloutKnobs
from meshwright.engines.shared.checked_plan import CheckedPlan
from meshwright.experiments.advice import search
from meshwright.experiments.advice.anchor import Anchor, anchor_on
from meshwright.experiments.advice.describing import described_changes, in_one_line
from meshwright.experiments.advice.job_advice import FurtherOption, JobAdvice, Outcome
from meshwright.experiments.advice.plans import plan_of_job
from meshwright.experiments.advice.pricing import KnobPricer, Priced
from meshwright.experiments.advice.proposal import Proposal, is_taken, propose, read_back
from meshwright.runs.user_jobs.user_job import UserJob
from meshwright.spec.layout import Pin
from meshwright.spec.placement import Plan

if TYPE_CHECKING:
    from meshwright.measure.metrics import Summary

_MOST_TRIES = 8
_GAIN_PER_CHANGE = 0.03
"""Each change brings an error of its own, so many of them must gain more than a few."""
_READ_BACK_TOLERANCE = 1.05
_NOTABLE_TIME, _NOTABLE_MEMORY = 0.97, 0.9
"""A further option is listed if it leaves at most this share of the step, or of a scarce memory."""


@dataclass(frozen=True)
class _Checked:
    """A state whose changes read back as a job that starts."""

    state: Ints
    proposal: Proposal
    plan: Plan


class Advisor:
    """Finds the advice for one job. `measured` has the figures of its log."""

    def __init__(self, user_job: UserJob, measured: "Summary | None" = None) -> None:
        estimates = user_job.estimate()
        self.predicted = plan_of_job(user_job, estimates)
        self.anchor = Anchor()
        if measured:
            trainers = (each for each in estimates if each.call.kind != "generate")
            fullest = max(trainers, key=lambda each: each.reserved_bytes)
            self.anchor = anchor_on(
                measured, self.predicted, fullest.reserved_bytes - fullest.allocated_bytes
            )
        self.current = self.anchor.applied(self.predicted)
        now = CheckedPlan(self.current, self.current.flow or user_job.flow, user_job.job.cluster)
        self.user_job, self.engine = _with_knobs(user_job, now)
        device, profile = now.cluster.device, user_job.request.profile
        self.error: float = likely_error("train", device, profile) or shipped()["errors"]["train"]

    @cached_property
    def knobs(self) -> list[Knob]:
        """The knobs that no flag decides, each without the choice that the job has now."""
        found, now, switches = [], self.engine.now, self.user_job.switches
        # Then the job's own budget is all that shows how long its sequences are.
        keeps_budget = "seq_len" in self.user_job.assumed and self.current.verdict != "does_not_fit"
        for knob in self.engine.knobs():
            choices = [each for each in knob.choices if not is_taken(now, knob, each, switches)]
            if knob.key == "token_budget" and keeps_budget:
                choices = [c for c in choices if c[knob.key] > self.engine.actor.token_budget]
            if choices and knob.key not in self.user_job.flagged:
                found.append(replace(knob, choices=choices))
        return found

    def _pricer(self, knobs: Sequence[Knob]) -> KnobPricer:
        return KnobPricer(self.user_job, self.engine, knobs, self.anchor)

    def advice(self) -> JobAdvice:
        pricer = self._pricer([knob for knob in self.knobs if not knob.last_resort])
        pool = search.explore(pricer)
        if self.current.verdict == "does_not_fit":
            return self._made_to_fit(pricer, pool)
        fitting = pool.take(pool.excess_bytes == 0)
        best_s = float(fitting.step_s.min(initial=self.current.iteration_s))
        least_gain = np.maximum(self.error, _GAIN_PER_CHANGE * fitting.changes)
        worthwhile = fitting.take((1 + least_gain) * fitting.step_s < self.current.iteration_s)
        if found := self._checked(pricer, worthwhile, fastest=True):
            return self._advice("faster", pricer, found, best_s)
        further = []
        if self.current.verdict == "tight" and not self.anchor.ran:
            roomy = fitting.take(fitting.peak_bytes <= self.current.memory_limit.most_fitting_bytes)
            further = _as_option(self._checked(pricer, roomy), "only if the job runs out of memory")
        return self._advice("leave", pricer, None, best_s, further)

    def _made_to_fit(self, pricer: KnobPricer, pool: Priced) -> JobAdvice:
        """Return the least change that fits, or else that is at least tight."""
        searches = [(pricer, pool)]
        if len(pricer.knobs) < len(self.knobs) and pool.excess_bytes.min() > 0:
            every = self._pricer(self.knobs)
            searches.append((every, search.explore(every)))
        limit = self.current.memory_limit
        for ceiling in limit.ceilings_bytes():
            for pricer, pool in searches:
                within = (pool.peak_bytes <= ceiling) & (pool.host_excess_bytes == 0)
                fitting = pool.take(within & (pool.changes > 0))
                if found := self._checked(pricer, fitting):
                    faster = fitting.take(
                        (1 + self.error) * fitting.step_s < found.plan.iteration_s
                    )
                    fastest = self._checked(pricer, faster, fastest=True)
                    further = _as_option(
                        fastest, "more changes than it takes to fit", found.proposal
                    )
                    return self._advice(
                        "made_to_fit", pricer, found, float(fitting.step_s.min()), further
                    )
        least = pool.states[pool.excess_bytes.argmin()]
        advice = self._advice("nothing_fits", pricer, None, self.current.iteration_s)
        further = [
            each for each in self._alternatives(pricer, least) if each.verdict != "does_not_fit"
        ]
        return replace(advice, further=further, least_bytes=int(pool.peak_bytes.min()))

    def pinned_advice(self, pins: Mapping[str, Pin]) -> JobAdvice | None:
        """Return the advice under which the job has these values, or None if no knob gives one."""
        wanted = {
            (self.engine.actor.name if name == "*" else name, key): value
            for name, pin in pins.items()
            for key, value in pin.given.items()
        }
        by_key = {(knob.calls[0], knob.key): knob for knob in self.knobs}
        layouts = {name: placed.layout for name, placed in self.current.calls.items()}
        unmet = {at: v for at, v in wanted.items() if getattr(layouts.get(at[0]), at[1], None) != v}
        # dp is no knob, and follows from the other degrees.
        ranks = {call: v for (call, key), v in wanted.items() if key == "dp" and call in layouts}
        turned = [(call, key) for call, key in unmet if not (key == "dp" and call in ranks)]
        if not by_key.keys() >= set(turned):
            return None
        self.knobs = [knob for at, knob in by_key.items() if at not in wanted]
        if not (unmet or ranks):
            return self.advice()
        forced = [
            replace(by_key[at], choices=[{**by_key[at].choices[0], at[1]: unmet[at]}])
            for at in turned
        ]
        pricer = self._pricer([*forced, *(knob for knob in self.knobs if not knob.last_resort)])
        start = (np.arange(len(pricer.knobs)) < len(forced)).astype(np.int64)
        pool = search.explore(pricer, start)
        holds = (pool.states >= start).sum(axis=1) == len(start)
        for call, dp in ranks.items():
            holds &= pricer.layouts(call, pool.states).dp == dp
        pool = pool.take(holds)
        limit = self.current.memory_limit
        for ceiling in limit.ceilings_bytes():
            fitting = pool.take(pool.peak_bytes <= ceiling)
            if found := self._checked(pricer, fitting, fastest=True):
                outcome: Outcome = "pinned" if found.state.any() else "leave"
                return self._advice(outcome, pricer, found, float(fitting.step_s.min()))
        return None

    def _checked(self, pricer: KnobPricer, found: Priced, fastest: bool = False) -> _Checked | None:
        """Return the state with the fewest changes, of all or of the fastest, that reads back."""
        for _ in range(_MOST_TRIES):
            if not len(found.states):
                break
            row = search.nearly_fastest(found) if fastest else search.fewest_changes(found)
            state = found.states[row]
            proposal = propose(pricer, state)
            changed = read_back(self.user_job, proposal)
            failed = np.zeros(len(state), np.bool_)
            if changed:
                plan = self.anchor.applied(plan_of_job(changed, changed.estimate()))
                read = CheckedPlan(plan, plan.flow or changed.flow, self.engine.cluster)
                failed[:] = [
                    n and not is_taken(read, k, k.choices[n - 1], changed.switches)
                    for k, n in zip(pricer.knobs, state.tolist(), strict=True)
                ]
                most_bytes = max(
                    _READ_BACK_TOLERANCE * found.peak_bytes[row],
                    plan.memory_limit.most_fitting_bytes,
                )
                is_as_priced = (
                    plan.iteration_s <= _READ_BACK_TOLERANCE * found.step_s[row]
                    and plan.fullest_bytes <= most_bytes
                )
                if is_as_priced and plan.verdict != "does_not_fit" and not failed.any():
                    return _Checked(state, proposal, plan)
            # Without a knob to blame, those that are turned here are not turned together again.
            turned = found.states[:, failed if failed.any() else state > 0] > 0
            found = found.take(turned.sum(axis=1) < (1 if failed.any() else turned.shape[1]))
        return None

    def _advice(
        self,
        outcome: Outcome,
        pricer: KnobPricer,
        found: _Checked | None,
        best_s: float,
        further: Sequence[FurtherOption] = (),
    ) -> JobAdvice:
        plan = found.plan if found else self.current
        advice = JobAdvice(
            self.user_job,
            self.predicted,
            self.current,
            plan,
            outcome,
            self.anchor,
            self.error,
            best_s,
        )
        if outcome == "nothing_fits":
            return advice
        state = found.state if found else np.zeros(len(pricer.knobs), np.int64)
        advice = replace(advice, further=[*further, *self._alternatives(pricer, state)])
        if not found:
            return advice
        needs = [knob.needs for knob in found.proposal.knobs if knob.needs]
        warnings = [*dict.fromkeys(needs), *self.engine.warnings(found.proposal.planned)]
        return replace(
            advice,
            changes=described_changes(self.user_job, found.proposal),
            edits=found.proposal.changes,
            warnings=warnings,
        )

    def _alternatives(self, pricer: KnobPricer, state: Ints) -> list[FurtherOption]:
        """Return each alternative that gains, on top of a state and in its layouts."""
        turned = [
            replace(k, choices=[k.choices[n - 1]])
            for k, n in zip(pricer.knobs, state.tolist(), strict=True)
            if n
        ]
        before, limit = pricer.price(state[None]), self.current.memory_limit
        is_scarce = before.peak_bytes[0] > limit.most_fitting_bytes
        found = []
        for alternative in self.engine.alternatives():
            with suppress(MeshwrightError):  # The device or the job's other options rule it out.
                priced = self._with_alternative(turned, alternative)
                for row in np.lexsort((priced.step_s, priced.excess_bytes))[:1]:
                    step_s, peak_bytes = float(priced.step_s[row]), int(priced.peak_bytes[row])
                    verdict = limit.verdict(peak_bytes) if priced.excess_bytes[row] else "fits"
                    is_smaller = is_scarce and peak_bytes < _NOTABLE_MEMORY * before.peak_bytes[0]
                    if is_smaller or (
                        step_s < _NOTABLE_TIME * before.step_s[0] and verdict != "does_not_fit"
                    ):
                        found.append(
                            FurtherOption(
                                alternative.how, alternative.catch, step_s, peak_bytes, verdict
                            )
                        )
        return sorted(found, key=lambda each: each.iteration_s)

    def _with_alternative(self, turned: Sequence[Knob], alternative: Alternative) -> Priced:
        choices, actor = [alternative.choice], (self.engine.actor.name,)
        if "regime" in alternative.choice and isinstance(self.engine, RolloutKnobs):
            sizes = self.engine.rollout_sizes()
            sizes = sizes[:: max(len(sizes) // 16, 1)]
            own = {"offload_trainer": False, "staleness": None, "partial_rollout": None}
            choices = [{**alternative.choice, **own, "rollout_gpus": size} for size in sizes]
        pricer = self._pricer([*turned, Knob("alternative", choices, constant({}), actor)])
        pricer.price(np.zeros((1, len(turned) + 1), np.int64))
        states = np.ones((len(choices), len(turned) + 1), np.int64)
        states[:, -1] = range(1, len(choices) + 1)
        return pricer.price(states)


def _as_option(
    found: _Checked | None, catch: str, advised: Proposal | None = None
) -> list[FurtherOption]:
    if not found:
        return []
    plan, how = found.plan, in_one_line(found.proposal, advised)
    return [FurtherOption(how, catch, plan.iteration_s, plan.fullest_bytes, plan.verdict)]


def _with_knobs(user_job: UserJob, now: CheckedPlan) -> tuple[UserJob, EngineKnobs]:
    if user_job.sheet is None:
        from meshwright.experiments.advice.planned_runs import with_pins_as_settings

        return with_pins_as_settings(user_job, now)
    is_verl_sft = user_job.engine == "verl" and user_job.flow.name == "sft"
    engine = find_importer("verl-sft" if is_verl_sft else user_job.engine).engine
    return user_job, find_knobs(user_job.engine, user_job.flow.name)(engine, user_job.sheet, now)

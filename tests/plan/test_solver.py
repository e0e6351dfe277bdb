from dataclasses import replace
from itertools import islice
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plan.plan_oracle import checked_rows, optimum, random_table, small_table

from meshwright.plan import anytime, small_search, solver
from meshwright.plan.annealer import Annealer
from meshwright.plan.regions import every_region
from meshwright.plan.relax import find_stages, plain_bound_us, stage_table
from meshwright.plan.solver import solve
from meshwright.plan.table_file import parse_table
from meshwright.plan.tree import Tree
from meshwright.spec.space import Space

SEEDS = st.integers(0, 2**32)


def assert_optimal(written, table, accepted=lambda rows: True):
    best, solution = optimum(written, accepted), solve(table)
    assert solution.finished
    assert (solution.plan and solution.plan.makespan_us) == best
    if solution.plan:
        assert solution.plan.lower_bound_us == best
        assert accepted(checked_rows(written, solution.plan))
    return solution.plan


@settings(max_examples=300)
@given(SEEDS)
def test_it_finds_what_exhaustive_search_finds(seed):
    written = small_table(seed)
    plan = assert_optimal(written, parse_table(written))
    on_all = optimum(written, lambda rows: all(r["gpus"] == written["gpus"] for r in rows.values()))
    assert not plan or (plan.all_gpus_us is None) == (on_all is None)


@settings(max_examples=120)
@given(SEEDS)
def test_the_small_search_agrees_with_the_compiled_one(seed):
    random = Random(seed)
    gpus, shared = random.choice(((1, False), (2, False), (2, False), (2, True), (12, True)))
    written = random_table(random, random.randint(2, 6), gpus, 6)
    written["models"]["b"] = written["models"]["a"]
    table = parse_table(written)
    names = tuple(call.name for call in table.calls)
    ways = ((names,), (names[:1], names[1:]))[: 1 + (gpus == 2)] if shared else ()
    tied = tuple(random.sample(names, random.choice((1, 2))))
    pinned = replace(table.calls[0], first_gpu=random.choice((None, None, 0, 1)))
    space = Space(arrangements=ways, same_degrees=(tied,))
    table = replace(table, calls=(pinned, *table.calls[1:]), space=space)
    small, compiled = solver._solve_small(table.fitting), solver._solve_compiled(table, 60, False)
    assert bool(small.plan) == bool(compiled.plan)
    if small.plan:
        assert small.plan.makespan_us == compiled.plan.makespan_us
        assert small.plan.all_gpus_us == compiled.plan.all_gpus_us
        assert small.plan.fullest_bytes <= table.memory_bytes


def test_a_small_search_that_takes_too_long_is_handed_over(monkeypatch):
    written = random_table(Random(3), 4, 2, 3) | {"memory_bytes": 1000}
    assert small_search.is_small(parse_table(written))
    monkeypatch.setattr(small_search, "_BUDGET", 0)
    assert assert_optimal(written, parse_table(written))


@settings(max_examples=80)
@given(SEEDS)
def test_pins_and_ties_bind_it(seed):
    written, random = small_table(seed), Random(seed)
    table = parse_table(written)
    pins = {c.name: random.choice((None, None, 0, 2)) for c in table.calls}
    tied = tuple(random.sample(list(pins), min(len(pins), random.choice((1, 2)))))

    def accepted(rows):
        shapes = {(min(rows[n]["on"]), rows[n]["dp"], rows[n]["tp"], rows[n]["pp"]) for n in tied}
        return len(shapes) == 1 and all(at in (None, min(rows[n]["on"])) for n, at in pins.items())

    calls = tuple(replace(call, first_gpu=pins[call.name]) for call in table.calls)
    assert_optimal(
        written, replace(table, calls=calls, space=Space(same_degrees=(tied,))), accepted
    )


@settings(max_examples=80)
@given(SEEDS)
def test_an_engines_arrangements_bind_it(seed):
    written, random = small_table(seed), Random(seed)
    written["gpus_per_node"] = written["gpus"]
    for row in (row for call in written["calls"] for row in call["layouts"]):
        row[1] = 1
    names = [call["name"] for call in written["calls"]]
    cut = random.randint(1, len(names))
    arrangements = ((tuple(names),), tuple(tuple(g) for g in (names[:cut], names[cut:]) if g))

    def follows(rows, groups):
        at = 0
        for group in groups:
            span = set(range(at, at + rows[group[0]]["gpus"]))
            if any(rows[name]["on"] != span for name in group):
                return False
            at += len(span)
        return True

    table = replace(parse_table(written), space=Space(arrangements=arrangements))
    assert_optimal(written, table, lambda rows: any(follows(rows, a) for a in arrangements))


def staged_table(seed):
    """Return a small table whose first call feeds the middle ones, which feed the last."""
    random = Random(seed)
    written = random_table(random, *random.choice(((4, 4, 3), (5, 3, 2))))
    calls = sorted(written["calls"], key=lambda call: call["name"])
    for call in calls[1:-1]:
        call["after"] = sorted({"c0", *call["after"]})
    calls[-1]["after"] = [call["name"] for call in calls[1:-1]]
    return written


def least_makespan_us(tree, unplaced):
    target_us = anytime.NEVER_US
    for region in every_region(tree.table, unplaced):
        tree.enter(region, [-1] * len(tree.table.calls), target_us, 0)
        while not tree.exhausted:
            tree.advance(10**6)
        target_us = tree.target_us
    return target_us + 1


@settings(max_examples=60)
@given(SEEDS)
def test_stages_change_no_optimum_and_no_relaxation_costs_more(seed):
    written = staged_table(seed)
    best = optimum(written)
    if best is None:
        return
    table = parse_table(written).fitting
    stages = [
        replace(stage, least_us=solve(stage_table(table, stage)).plan.makespan_us)
        for stage in find_stages(table)
    ]
    assert stages
    tree = Tree(table, (), stages)
    assert plain_bound_us(table) <= best == least_makespan_us(tree, 0)
    for unplaced in range(1, 2 ** len(table.calls) - 1):
        assert least_makespan_us(tree, unplaced) <= best


def annealed(annealer):
    steps = annealer.run()
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def test_annealing_keeps_pins_and_ties_and_usually_finds_the_optimum():
    reached = []
    for seed in range(30):
        random = Random(seed)
        written = random_table(random, 5, 8, 8) | {"memory_bytes": 250}
        table = parse_table(written)
        tied = tuple(call.name for call in random.sample(table.calls, random.choice((1, 2))))
        calls = (replace(table.calls[0], first_gpu=random.choice((None, 0, 2))), *table.calls[1:])
        table = replace(table, calls=calls, space=Space(same_degrees=(tied,))).fitting
        if not (best := solve(table).plan):
            continue
        plan = solver.as_plan(table, annealed(Annealer(Tree(table))))
        rows = checked_rows(written, plan)
        assert calls[0].first_gpu in (None, min(rows[calls[0].name]["on"]))
        assert len({(min(rows[n]["on"]), rows[n]["dp"], rows[n]["tp"]) for n in tied}) == 1
        reached.append(plan.makespan_us == best.makespan_us)
    assert len(reached) > 20
    assert sum(reached) >= 0.7 * len(reached)


@pytest.mark.parametrize("seed", range(8))
def test_wherever_it_stops_the_plan_is_valid_and_the_bound_true(seed, monkeypatch):
    written = random_table(Random(seed), 6, 12, 6) | {"memory_bytes": 300}
    table = parse_table(written).fitting
    best = solve(table, time_limit_s=60).plan
    assert best.optimal
    monkeypatch.setattr(anytime, "_HEAD_START", 0)
    monkeypatch.setattr(anytime, "_SLICE", 20_000)
    search = anytime.AnytimeSearch(table)
    for _ in islice(search.steps(), 1500):
        assert search.bound_us <= best.makespan_us <= search.best_us
    checked_rows(written, solver.as_plan(table, search.best))


def test_a_stopped_search_repeats_and_reports_its_gap(monkeypatch):
    written = random_table(Random(1), 14, 32, 12) | {"memory_bytes": 10_000}
    monkeypatch.setattr(solver, "DEFAULT_WORK", 150_000_000)
    first, second = (solve(parse_table(written)) for _ in range(2))
    assert first.plan == second.plan
    assert not first.finished
    assert 0 < first.plan.lower_bound_us < first.plan.makespan_us
    checked_rows(written, first.plan)


def test_no_time_at_all_still_gives_a_plan_for_the_largest_flow():
    written = random_table(Random(2), 32, 64, 12) | {"memory_bytes": 100_000}
    plan = solve(parse_table(written), time_limit_s=0).plan
    assert not plan.optimal
    checked_rows(written, plan)

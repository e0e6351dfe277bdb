"""The rules of a cost table, GPU by GPU, and exhaustive search, in code of their own."""

from itertools import permutations, product
from random import Random

COLUMNS = ["gpus", "align", "dp", "tp", "pp", "time_us", "static_bytes", "active_bytes"]


def placements(table, call):
    for values in call["layouts"]:
        row = dict(zip(COLUMNS, values, strict=True))
        for first in range(0, table["gpus"] - row["gpus"] + 1, row["align"]):
            yield row | {"on": set(range(first, first + row["gpus"]))}


def fits(table, rows):
    for gpu in range(table["gpus"]):
        here = [row for row in rows.values() if gpu in row["on"]]
        held = sum(row["static_bytes"] for row in here)
        if any(held + row["active_bytes"] > table["memory_bytes"] for row in here):
            return False
    return True


def cost(table, rows, order):
    calls = {call["name"]: call for call in table["calls"]}
    work = []
    for name in order:
        trainer = calls[name]["weights_from"]
        targets = [other for other in order if trainer and calls[other]["weights_from"] == trainer]
        for target in targets if targets[:1] == [name] else []:
            a, b = rows[trainer], rows[target]
            size = table["models"][calls[name]["model"]]["weight_bytes"]
            rate = min(a["gpus"], b["tp"] * b["pp"]) * table["move"]["bytes_per_us"]
            same = all(a[key] == b[key] for key in ("on", "dp", "tp", "pp"))
            work.append(
                (None, a["on"] | b["on"], 0 if same else table["move"]["latency_us"] + size // rate)
            )
        work.append((name, rows[name]["on"], rows[name]["time_us"]))
    busy, ended = [0] * table["gpus"], {}
    for iteration in range(table["iterations"]):
        for name, gpus, duration in work:
            waits = [busy[gpu] for gpu in gpus]
            if name:
                waits += [ended[other, iteration] for other in calls[name]["after"]]
                waits += [ended.get((o, iteration - 1), 0) for o in calls[name]["after_previous"]]
            ended[name, iteration] = max(waits) + duration
            for gpu in gpus:
                busy[gpu] = ended[name, iteration]
    return max(busy)


def orders(table):
    after = {call["name"]: call["after"] for call in table["calls"]}
    return [
        order
        for order in permutations(after)
        if all(set(after[name]) <= set(order[:at]) for at, name in enumerate(order))
    ]


def optimum(table, accepted=lambda rows: True):
    """Return the least makespan, or None if nothing fits."""
    names, every_order = [call["name"] for call in table["calls"]], orders(table)
    choices = product(*(list(placements(table, call)) for call in table["calls"]))
    plans = (dict(zip(names, choice, strict=True)) for choice in choices)
    valid = (rows for rows in plans if accepted(rows) and fits(table, rows))
    return min((cost(table, rows, order) for rows in valid for order in every_order), default=None)


def checked_rows(table, plan):
    """Insist that a plan is valid and costs what it says, and return its rows."""
    rows = {}
    for call in table["calls"]:
        placed = plan.calls[call["name"]]
        degrees = (placed.layout.dp, placed.layout.tp, placed.layout.pp)
        (rows[call["name"]],) = (
            row
            for row in placements(table, call)
            if (row["dp"], row["tp"], row["pp"]) == degrees and row["on"] == set(placed.span)
        )
        assert set(call["after"]) <= set(plan.order[: plan.order.index(call["name"])])
    assert fits(table, rows)
    assert cost(table, rows, plan.order) == plan.makespan_us
    return rows


def random_table(random, calls, gpus, rows):
    """Return a table whose larger layouts are usually, but not always, faster and smaller."""
    shapes = [
        (dp, tp, pp)
        for dp in range(1, gpus + 1)
        for tp in (1, 2, 4)
        for pp in (1, 2)
        if dp * tp * pp <= gpus
    ]
    names = [f"c{index}" for index in range(calls)]
    # A few shapes for all calls make equal layouts, and so free moves, common.
    shapes = random.sample(shapes, min(len(shapes), rows + 2))
    written = []
    for index, name in enumerate(names):
        work, state = random.randint(1, 400), random.choice((0, 20, 60, 120))
        layouts = []
        for dp, tp, pp in random.sample(
            shapes, min(len(shapes), random.randint(1 + rows // 2, rows))
        ):
            size = dp * tp * pp
            align = random.choice((1, 2, 3, size, size))
            time = int(work / size ** random.uniform(0.4, 1))
            layouts.append(
                [size, align, dp, tp, pp, time, state // (tp * pp), random.randint(0, 40)]
            )
        others = [other for other in names if other != name]
        written.append(
            {
                "name": name,
                "model": random.choice("ab"),
                "after": [other for other in names[:index] if random.random() < 0.4],
                "after_previous": [other for other in names if random.random() < 0.15],
                "weights_from": random.choice(others)
                if others and random.random() < 0.35
                else None,
                "layouts": layouts,
            }
        )
    random.shuffle(written)
    return {
        "format": "cost-table/1",
        "gpus": gpus,
        "gpus_per_node": 4,
        "memory_bytes": random.choice((25, 40, 60, 500)) * max(calls, 3),
        "iterations": random.randint(1, 4),
        "move": {"latency_us": random.choice((0, 5, 60)), "bytes_per_us": 3},
        "models": {name: {"weight_bytes": random.choice((0, 90, 600))} for name in "ab"},
        "layout_columns": list(COLUMNS),
        "calls": written,
    }


def small_table(seed):
    random = Random(seed)
    calls, gpus, rows = random.choice(
        ((1, 6, 5), (2, 8, 6), (3, 6, 4), (4, 4, 3), (5, 3, 2), (4, 2, 3))
    )
    return random_table(random, calls, gpus, rows)

"""Fit the cost model's constants to a table of published runs, and score them on held-out runs.

    python benchmarks/fit_constants.py runs.csv --untimed nanotron --write

Each figure comes from constants fitted again without the runs that it scores: without the source
for step time, and without the hidden size for memory.
The verdicts on memory are given without the source, and so is every figure beside a peer's.
A peer is compared on the rows that it answers, and on no others.
"""

import argparse
import csv
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mean, median
from typing import get_args

from time_ranges import CALIBRATED_SOURCE, CALIBRATION_RUNS, Fold, fit_spreads

from meshwright.base.files import write_document
from meshwright.base.units import GIB
from meshwright.cost import constants
from meshwright.cost.estimate import usable_bytes
from meshwright.cost.time_range import SHIPPED_SPREADS, SPREADS_FORMAT
from meshwright.experiments.calibration.constant_fitting import fit_defaults, fit_memory_defaults
from meshwright.experiments.calibration.observations import Observation, fill_unknowns
from meshwright.experiments.calibration.profile_fitting import fit_profile
from meshwright.experiments.calibration.run_table import (
    PREDICTION_COLUMNS,
    estimate_runs,
    read_run_table,
)
from meshwright.spec.cost_constants import Factors
from meshwright.spec.memory_limit import MemoryLimit, MemoryVerdict
from meshwright.views.table import Table, csv_text

Rows = list[Observation]
Predicted = dict[str, dict]
VERDICTS = get_args(MemoryVerdict)
FEWEST_FOR_A_SHARE, FEWEST_LAYOUTS = 20, 5
DRAWS = 30


def grouped(rows: Iterable[Observation], key: Callable[[Observation], object]) -> dict:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def without(rows: Rows, part: Rows) -> Rows:
    left = {row.id for row in part}
    return [row for row in rows if row.id not in left]


def time_folds(rows: Rows, untimed: list[str]) -> list[Fold]:
    """Return each source's runs, with constants fitted without."""
    parts = grouped(rows, lambda row: row.source).values()
    return [(part, fit_defaults(without(rows, part), untimed)) for part in parts]


def held_out_by_source(folds: list[Fold]) -> Predicted:
    predicted = {}
    for part, factors in folds:
        predicted |= {found["id"]: found for found in estimate_runs(part, base=factors)}
    return predicted


def with_memory_held_out_by_width(rows: Rows, by_source: Predicted) -> Predicted:
    predicted = {key: dict(found) for key, found in by_source.items()}
    trained = [row for row in rows if row.call.kind == "train"]
    # By width, so that a model's shortened or lengthened kin leave with it.
    for part in grouped(trained, lambda row: row.call.model.hidden).values():
        for found in estimate_runs(part, base=fit_memory_defaults(without(rows, part))):
            predicted[found["id"]] |= {name: found[name] for name in PREDICTION_COLUMNS[2:]}
    return predicted


def calibrated_error(part: Rows, factors: Factors) -> float:
    """Return the error on a source's other runs after calibrating on a few, over many draws."""
    draw = random.Random(0)
    part, errors = fill_unknowns(part, factors), []
    for _ in range(DRAWS):
        chosen = draw.sample(part, CALIBRATION_RUNS)
        others = without(part, chosen)
        found = estimate_runs(others, fit_profile(chosen, base=factors), factors)
        errors.append(scores(others, {each["id"]: each for each in found})["time"])
    return mean(errors)


def scores(rows: Rows, predicted: Predicted) -> dict[str, float | None]:
    pairs = [(row, predicted[row.id]) for row in rows if predicted.get(row.id, {}).get("step_s")]

    def error(measured: str, column: str, unit: float) -> float | None:
        both = [(getattr(row, measured), found[column]) for row, found in pairs]
        errors = [abs(float(ours) * unit / real - 1) for real, ours in both if real and ours]
        return median(errors) if errors else None

    def misjudged(ran: bool) -> float | None:
        wrong = [int(found["fits"]) != ran for row, found in pairs if row.ran == ran]
        return mean(wrong) if len(wrong) >= FEWEST_FOR_A_SHARE else None

    return {
        "time": error("time_s", "step_s", 1),
        "regret": regret([row for row, _ in pairs if row.time_s], predicted),
        "allocated": error("allocated_bytes", "allocated_gib", GIB),
        "reserved": error("reserved_bytes", "reserved_gib", GIB),
        "missed OOMs": misjudged(False),
        "false OOMs": misjudged(True),
    }


def regret(rows: Rows, predicted: Predicted) -> float | None:
    """Return how much slower than a job's fastest layout its first-ranked one ran."""

    def job(row: Observation) -> tuple:
        call, model = row.call, row.call.model
        shape = model.layers, model.hidden, model.ffn, model.experts
        work = call.seq_len, call.global_batch, call.dtype
        return shape, work, row.cluster.device.name, row.cluster.gpus

    losses = []
    for layouts in grouped((row for row in rows if row.call.kind == "train"), job).values():
        if len(layouts) >= FEWEST_LAYOUTS:
            first = min(layouts, key=lambda row: float(predicted[row.id]["step_s"]))
            losses.append(first.time_s / min(row.time_s for row in layouts) - 1)
    return median(losses) if losses else None


def means(sources: dict[str, Rows], predicted: Predicted, untimed: list[str]) -> dict:
    """Average over the sources that train. The `untimed` ones count for memory alone."""
    values = defaultdict(list)
    for source, rows in sources.items():
        for name, value in scores(rows, predicted).items():
            skipped = source in untimed and name in ("time", "regret")
            if value is not None and rows[0].call.kind == "train" and not skipped:
                values[name].append(value)
    return {name: mean(each) for name, each in values.items()}


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def report_verdicts(rows: Rows, predicted: Predicted, band: float) -> None:
    """Print the verdicts that runs get, where the band around the limit is this share of it."""
    lines = []
    trained = [row for row in rows if row.call.kind == "train" and row.ran is not None]
    groups = grouped(trained, lambda row: (row.source, row.ran))
    groups |= grouped(trained, lambda row: ("All runs", row.ran))
    for (source, ran), part in groups.items():
        counts: Counter[str] = Counter()
        for row in part:
            room = usable_bytes(row.cluster)
            limit = MemoryLimit(room, int(band * room), int(band * room))
            counts[limit.verdict(predicted[row.id]["reserved_gib"] * GIB)] += 1
        shares = (percent(counts[verdict] / len(part)) for verdict in VERDICTS)
        lines.append([source, "ran" if ran else "OOM", str(len(part)), *shares])
    header = ["Held out by source", "Outcome", "Runs", *VERDICTS]
    print(f"\n{Table(header, lines).markdown()}")


def report_calibration(rows: Rows, factors: Factors, untimed: list[str]) -> None:
    lines, trained = [], []
    for source, part in grouped(rows, lambda row: row.source).items():
        if len(part) >= CALIBRATED_SOURCE and source not in untimed:
            starts = factors, fit_defaults(without(rows, part), untimed)
            errors = [calibrated_error(part, start) for start in starts]
            lines.append([source, *map(percent, errors)])
            trained += [errors] if part[0].call.kind == "train" else []
    lines.append(
        ["Mean of training", *(percent(mean(each)) for each in zip(*trained, strict=True))]
    )
    header = [f"After {CALIBRATION_RUNS} runs", "From the shipped", "From the held-out constants"]
    print(f"\n{Table(header, lines).markdown()}")


def report(rows: Rows, tools: dict[str, Predicted], untimed: list[str]) -> None:
    sources = grouped(rows, lambda row: row.source)
    lines = []
    for source, part in sources.items():
        times = [scores(part, predicted)["time"] for predicted in tools.values()]
        lines.append([source, str(len(part)), *map(percent, times)])
    print(Table(["Step time", "Runs", *tools], lines).markdown(), end="\n\n")
    averages = [means(sources, predicted, untimed) for predicted in tools.values()]
    lines = [[name, *(percent(each.get(name)) for each in averages)] for name in averages[0]]
    print(Table(["Mean over sources", *tools], lines).markdown(), end="\n\n")


def report_beside_peer(
    rows: Rows, ours: Predicted, name: str, theirs: Predicted, untimed: list[str]
) -> None:
    """Score both tools on the rows that the peer answers."""
    answered = [row for row in rows if theirs.get(row.id, {}).get("step_s")]
    print(f"{name} answers {len(answered):,} of {len(rows):,} runs. On those:\n")
    report(answered, {"Held out": ours, name: theirs}, untimed)


def plot(rows: Rows, predicted: Predicted, path: Path) -> None:
    from matplotlib import pyplot as plt

    figure, (times, sizes) = plt.subplots(1, 2, figsize=(11, 5.2), layout="constrained")
    for index, (source, part) in enumerate(grouped(rows, lambda row: row.source).items()):
        style = {"s": 5 if len(part) > 300 else 16, "color": plt.get_cmap("tab20")(index * 2 % 19)}
        style |= {
            "linewidths": 0,
            "zorder": 1 / len(part),
            "alpha": 0.4 if len(part) > 300 else 0.9,
        }
        for axes, measured, column, unit in (
            (times, "time_s", "step_s", 1),
            (sizes, "reserved_bytes", "reserved_gib", GIB),
        ):
            known = [row for row in part if getattr(row, measured)]
            x = [getattr(row, measured) / unit for row in known]
            if known:
                axes.scatter(x, [predicted[row.id][column] for row in known], label=source, **style)
    for axes, title, unit in ((times, "Step time", "s"), (sizes, "Reserved memory", "GiB")):
        axes.set(xscale="log", yscale="log", title=f"{title}, held out")
        axes.set(xlabel=f"measured, {unit}", ylabel=f"predicted, {unit}")
        axes.axline((10, 10), (100, 100), color="black", linewidth=0.6)
        axes.legend(fontsize=8, frameon=False, markerscale=1.5)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--untimed", action="append", default=[], help="a source with bad times")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PREDICTIONS.csv")
    parser.add_argument("--out", type=Path, help="store the held-out predictions")
    parser.add_argument("--plot", type=Path, help="draw them (needs matplotlib)")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    args = parser.parse_args()
    # Generation has constants of its own, which `generation.py` fits.
    rows = [row for row in read_run_table(args.runs).observations if row.call.kind != "generate"]
    folds = time_folds(rows, args.untimed)
    factors, by_source = fit_defaults(rows, args.untimed), held_out_by_source(folds)
    predicted = with_memory_held_out_by_width(rows, by_source)
    averages = means(grouped(rows, lambda row: row.source), predicted, args.untimed)
    tools = {"Held out": predicted}
    tools["Fitted to all"] = {found["id"]: found for found in estimate_runs(rows, base=factors)}
    report(rows, tools, args.untimed)
    for name, _, path in (peer.partition("=") for peer in args.peer):
        with Path(path).open(newline="") as file:
            theirs = {found["id"]: found for found in csv.DictReader(file)}
        report_beside_peer(rows, by_source, name, theirs, args.untimed)
    report_verdicts(rows, by_source, averages["reserved"])
    report_calibration(rows, factors, args.untimed)
    spreads, coverage = fit_spreads(folds, args.untimed)
    print(f"\n{coverage.markdown()}")
    if args.out:
        cells = ([found[name] for name in PREDICTION_COLUMNS] for found in predicted.values())
        args.out.write_text(csv_text(PREDICTION_COLUMNS, cells))
    if args.plot:
        plot(rows, predicted, args.plot)
    if args.write:
        errors = {"train": round(averages["time"], 3)}
        errors["memory"] = round(averages["reserved"], 3)
        write_document(constants.SHIPPED, constants.FORMAT, {"factors": factors, "errors": errors})
        write_document(SHIPPED_SPREADS, SPREADS_FORMAT, {"spreads": spreads})


if __name__ == "__main__":
    main()

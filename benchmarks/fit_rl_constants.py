"""Fit the constants of an RL step to a table of measured RL runs, and report held-out errors.

    python benchmarks/fit_rl_constants.py rl-runs.csv [--write] [--predictions FILE] [--rows]

These factors multiply the estimates of training and generation, so refit them after those.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import exp, log
from pathlib import Path
from statistics import mean, median

import numpy as np

from meshwright.base.files import write_document
from meshwright.cost.rl.constants import RL_FORMAT, SHIPPED_RL
from meshwright.experiments.calibration.rl_fitting import (
    TimedRun,
    fit_own_factors,
    fit_rl_defaults,
    published_scopes,
    users_scopes,
)
from meshwright.experiments.calibration.run_table import read_run_table
from meshwright.measure.phases import MAIN_PHASES

SCORED = ("step_s", "generate_s", "logprob_s", "train_s", "sync_s")
FAMILIES = ("nemo_rl", "verl_practice")
"""Sources whose names start with one of these have the same authors or jobs."""
FEWEST_ROWS = 3


def family(timed: TimedRun) -> str:
    source = timed.run.source
    return next((name for name in FAMILIES if source.startswith(name)), source)


def held_out(runs: Sequence[TimedRun]) -> list[TimedRun]:
    """Return each run under factors that were fitted without its family of sources."""
    factors = {
        name: fit_rl_defaults([each for each in runs if family(each) != name])
        for name in set(map(family, runs))
    }
    return [each.scaled(factors[family(each)], published_scopes) for each in runs]


def by_source(runs: Sequence[TimedRun]) -> dict[str, list[TimedRun]]:
    """Group the runs by source. Sources with few runs are pooled as `small`."""
    sources = [each.run.source for each in runs]
    groups = defaultdict(list)
    for each, source in zip(runs, sources, strict=True):
        groups[source if sources.count(source) >= FEWEST_ROWS else "small"].append(each)
    return dict(sorted(groups.items()))


def ratios(runs: Sequence[TimedRun], name: str) -> list[float]:
    return [own[name] for each in runs if name in (own := each.ratios())]


def after_one_job(runs: Sequence[TimedRun]) -> list[float]:
    """Calibrate on each job of a source in turn, and return the ratios of its other steps."""
    found = []
    for one in runs:
        if others := [
            each for each in runs if each is not one and each.run.source == one.run.source
        ]:
            factors = fit_own_factors([one])
            found += ratios([each.scaled(factors, users_scopes) for each in others], "step_s")
    return found


def error_columns(groups: Mapping[str, Sequence[TimedRun]]) -> dict[str, dict[str, list[float]]]:
    """Return each source's ratios. The pooled small ones have too few jobs to calibrate on."""
    return {
        source: {name: ratios(own, name) for name in SCORED}
        | {"calibrated": [] if source == "small" else after_one_job(own)}
        for source, own in groups.items()
    }


def report(title: str, groups: Mapping[str, Mapping[str, Sequence[float]]]) -> dict[str, float]:
    """Print the median error of each source, and return the means over the sources."""
    errors = {
        source: {name: median(abs(r - 1) for r in own) for name, own in columns.items() if own}
        for source, columns in groups.items()
    }
    names = list(next(iter(groups.values())))
    errors["mean"] = {n: mean(row[n] for row in errors.values() if n in row) for n in names}
    print(f"\n{title:20}" + "".join(f"{name.removesuffix('_s'):>11}" for name in names))
    for source, row in errors.items():
        print(f"{source:20}" + "".join(f"{row[n]:11.1%}" if n in row else " " * 11 for n in names))
    return {name: round(error, 3) for name, error in errors["mean"].items()}


def spread(groups: Sequence[Sequence[float]]) -> float:
    """Return the factor within which four in five ratios lie, if all sources weigh the same."""
    pairs = sorted((abs(log(r)), 1 / len(group)) for group in groups for r in group)
    weights = np.cumsum([weight for _, weight in pairs])
    return round(exp(pairs[int(np.searchsorted(weights, 0.8 * weights[-1]))][0]), 3)


def write_predictions(runs: Sequence[TimedRun], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("id", "fits", "step_s", *MAIN_PHASES))
        for each in runs:
            phases = (each.step.phases[name] for name in MAIN_PHASES)
            writer.writerow((each.run.id, int(each.step.fits), each.step.step_s, *phases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    parser.add_argument("--predictions", type=Path, help="write the held-out estimates here")
    parser.add_argument("--rows", action="store_true", help="print each held-out run's ratios")
    args = parser.parse_args()
    runs = [TimedRun.unfitted(run) for run in read_run_table(args.table).rl_runs]
    factors, unseen = fit_rl_defaults(runs), held_out(runs)
    for index, each in enumerate(unseen if args.rows else ()):
        own = each.ratios()
        cells = "".join(f"{own[name]:6.2f}" if name in own else " " * 6 for name in SCORED)
        print(f"{index:4} {each.run.id:28}{cells}{'' if each.step.fits else '  refused'}")
    fitted = by_source([each.scaled(factors, published_scopes) for each in runs])
    report("fitted", error_columns(fitted))
    columns = error_columns(by_source(unseen))
    errors = report("held out", columns)
    refused = mean(mean(not each.step.fits for each in own) for own in fitted.values())
    print(f"refused: {refused:.1%}")
    spreads = {n: spread([own[n] for own in columns.values()]) for n in ("step_s", "calibrated")}
    if args.predictions:
        write_predictions(unseen, args.predictions)
    if args.write:
        body = {"factors": factors, "errors": errors, "spreads": spreads}
        write_document(SHIPPED_RL, RL_FORMAT, body)


if __name__ == "__main__":
    main()

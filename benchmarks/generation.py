"""Fit generation's constants to published runs, and score them on sources that were held out.

    python benchmarks/generation.py generate-runs.csv runs.csv --unfitted dstack_2024 \\
        --dated argonne_bench --write

It also times `mw estimate --runs` on the first table, repeated to at least 20,000 rows.
"""

import argparse
import csv
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from math import exp, log
from pathlib import Path
from statistics import mean, median, quantiles

from meshwright.base.files import write_document
from meshwright.cost.constants import FORMAT, SHIPPED_GENERATION
from meshwright.experiments.calibration.generation_fitting import fit_generation
from meshwright.experiments.calibration.observations import Observation
from meshwright.experiments.calibration.run_table import estimate_runs, read_run_table
from meshwright.spec.cost_constants import Factors
from meshwright.views.table import Table

TIMED_ROWS = 20_000
Rows = list[Observation]


def predicted(rows: Rows, factors: Factors) -> dict[str, float]:
    return {found["id"]: found["step_s"] for found in estimate_runs(rows, base=factors)}


def error(rows: Rows, seconds: dict[str, float]) -> float | None:
    errors = [abs(seconds[row.id] / row.time_s - 1) for row in rows if row.id in seconds]
    return median(errors) if errors else None


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def rows_per_second(path: Path) -> float:
    """Return the rows that a whole `mw estimate --runs` gets through in a second of CPU time."""
    header, *rows = path.read_text().splitlines()
    rows *= -(-TIMED_ROWS // len(rows))
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "runs.csv")
        table.write_text("\n".join((header, *rows)))
        command = [sys.executable, "-m", "meshwright", "estimate", "--runs", table]
        subprocess.run(command, check=True, capture_output=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return len(rows) / (used.ru_utime + used.ru_stime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--unfitted", action="append", default=[], help="a source to score only")
    parser.add_argument("--dated", action="append", default=[], help="a source of old engines")
    parser.add_argument("--peer", type=Path, help="another tool's predictions, by id")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    args = parser.parse_args()
    tables = [read_run_table(path).observations for path in args.tables]
    rows = [row for table in tables for row in table if row.call.kind == "generate" and row.time_s]
    rows = [replace(row, dated=True) if row.source in args.dated else row for row in rows]
    fitted = [row for row in rows if row.source not in args.unfitted]
    peer = {}
    if args.peer:
        with args.peer.open(newline="") as file:
            peer = {
                row["id"]: float(row["step_s"]) for row in csv.DictReader(file) if row["step_s"]
            }
    factors = fit_generation(fitted)
    lines, errors, misses = [], [], []
    for source in sorted({row.source for row in rows}):
        part = [row for row in rows if row.source == source]
        held_out = predicted(part, fit_generation([row for row in fitted if row.source != source]))
        answered = [row for row in part if row.id in peer]
        figures = error(part, held_out), error(part, predicted(part, factors))
        compared = error(answered, held_out), error(answered, peer)
        own = [str(len(part)), *map(percent, figures)]
        lines.append([source, *own, str(len(answered)), *map(percent, compared)])
        if source not in args.unfitted and any(row.source == source for row in tables[0]):
            errors.append(figures[0])
            misses += [abs(log(held_out[row.id] / row.time_s)) for row in part]
    header = ["Source", "Runs", "Held out", "Fitted to all"]
    header += ["The peer's runs", "Held out on those", "Peer"]
    print(Table(header, lines).markdown())
    print(f"\nMean over the first table's fitted sources, held out: {mean(errors):.1%}")
    spread = exp(quantiles(misses, n=10)[-1])
    print(f"Nine in ten of their runs are within a factor of {spread:.2f}")
    print(f"mw estimate --runs: {rows_per_second(args.tables[0]):,.0f} rows a second")
    if args.write:
        document = {"factors": factors, "errors": {"generate": round(mean(errors), 3)}}
        document["spreads"] = {"generate": round(spread, 3)}
        write_document(SHIPPED_GENERATION, FORMAT, document)


if __name__ == "__main__":
    main()

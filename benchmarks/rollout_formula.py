"""Compare the rollout's formula with the tests' event simulation, over real sets of lengths.

    python benchmarks/rollout_formula.py response-lengths.json

The file maps a set's name to its `cap` and its `lengths`. The formula gets only a set's mean and
quantiles. The simulation draws from the lengths themselves.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from meshwright.views.table import Table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cost.rollout_simulation import ROLLOUTS, formula_error

MOST_EVENTS = 4e7
"""Short responses are quick to simulate and have the noisiest tails, so they get more draws."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=Path)
    sets = json.loads(parser.parse_args().lengths.read_text())
    errors = {}
    for name, observed in sets.items():
        lengths = np.clip(np.ravel(observed["lengths"]), 1, observed["cap"])
        errors[name] = []
        for rollout in ROLLOUTS.values():
            draws = int(np.clip(MOST_EVENTS / lengths.mean() / rollout.sequences, 16, 400))
            errors[name].append(formula_error(rollout, lengths, observed["cap"], draws))
    lines = [[name, *(f"{each:+.1%}" for each in found)] for name, found in errors.items()]
    print(Table(["Lengths", *ROLLOUTS], lines).markdown())
    sizes = np.abs([*errors.values()])
    print(
        f"\nMedian {np.median(sizes):.1%}, worst {sizes.max():.1%}; {(sizes <= 0.05).sum()} of "
        f"{sizes.size} within 5%. The worst set's mean is {sizes.mean(axis=1).max():.1%}."
    )


if __name__ == "__main__":
    main()

"""Which subset sizes PKPO's estimators allow: one rule for preflight and for the arithmetic."""

from typing import Literal

Estimator = Literal["s", "sloo", "sloo_minus_one"]


def allowed_k(samples: int, estimator: Estimator) -> range:
    """Return the values of `k` that a PKPO estimator accepts on a group of `samples`.

    `sloo` needs k samples besides the one left out, and `sloo_minus_one` one besides it.
    """
    lowest = 2 if estimator == "sloo_minus_one" else 1
    return range(lowest, samples if estimator == "sloo" else samples + 1)


def explain_k(samples: int, k: int, estimator: Estimator) -> str:
    """Return the error message for a `k` that is not in `allowed_k`."""
    ks = allowed_k(samples, estimator)
    takes = f"k from {ks[0]} to {ks[-1]}" if ks else "no k at all"
    return f"k is {k}, but on a group of {samples}, PKPO's {estimator} takes {takes}"

"""From rewards to advantages: plain functions on NumPy arrays, with no torch.

`grpo`, `dr_grpo`, `pkpo` and `annealed_mix` take the rewards of one group. `by_group` applies any
of them to a batch in which some samples failed.
"""

from collections.abc import Callable
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshwright.spec.pkpo import Estimator, allowed_k, explain_k

Floats = NDArray[np.float64]


def _group(rewards: ArrayLike) -> Floats:
    values = np.asarray(rewards, np.float64)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise ValueError("expected the rewards of one group: one or more finite numbers")
    return values


def standardize(values: Floats) -> Floats:
    """Return `values` with mean 0 and sample deviation 1, or zeros if they are all equal."""
    if len(values) < 2 or values.min() == values.max():
        return np.zeros_like(values)
    return np.asarray((values - values.mean()) / (values.std(ddof=1) + 1e-6))


def grpo(rewards: ArrayLike) -> Floats:
    """Return GRPO's advantages: a group's rewards, scaled to mean 0 and deviation 1."""
    return standardize(_group(rewards))


def dr_grpo(rewards: ArrayLike) -> Floats:
    """Return Dr. GRPO's advantages: a group's rewards less their mean.

    GRPO also divides by their standard deviation, which favours very easy and very hard prompts.
    """
    values = _group(rewards)
    return np.asarray(values - values.mean())


def _chance_of_being_best(n: int, k: int) -> Floats:
    """Return C(p, k-1) / C(n, k) for each rank p: the share of k-subsets that it tops.

    Built from the top down as a product of ratios below one, so no binomial is ever formed.
    """
    ranks = np.arange(n - 1, 0, -1)
    ratios = np.maximum(ranks - k + 1, 0) / ranks
    return np.cumprod(np.concatenate([[k / n], ratios]))[::-1]


def _sums_before(terms: Floats) -> Floats:
    """Return the sums of the first 0, 1, ... and all of the terms."""
    return np.concatenate([[0.0], np.cumsum(terms)])


def _sums_from(terms: Floats) -> Floats:
    return _sums_before(terms[::-1])[::-1]


def pkpo(rewards: ArrayLike, k: int, estimator: Estimator = "sloo_minus_one") -> Floats:
    """Return each sample's credit for the expected best of `k` samples, in O(n log n).

    Over all k-subsets of the group, `s` adds up the maxima of those that hold the sample, and
    `sloo_minus_one` what the sample adds to those maxima. `sloo` is `s` less a baseline from the
    other samples. All are divided by the number of subsets.
    """
    values = _group(rewards)
    n = len(values)
    if estimator not in get_args(Estimator):
        raise ValueError(f"unknown estimator {estimator!r}; there are {get_args(Estimator)}")
    if k not in allowed_k(n, estimator):
        raise ValueError(explain_k(n, k, estimator))
    order = np.argsort(values, kind="stable")
    x, best = values[order], _chance_of_being_best(n, k)
    if estimator == "sloo_minus_one":
        credit = _sums_before(best[1:] * np.diff(x))
    else:
        # Of the subsets that rank q tops, (k-1)/q hold any one sample below it.
        credit = best * x + _sums_from(best[1:] * x[1:] * (k - 1) / np.arange(1, n))
    if estimator == "sloo":
        # Without the sample, those above it move down one rank.
        others = _chance_of_being_best(n - 1, k)
        credit -= k / (n - 1) * (_sums_before(others * x[:-1]) + _sums_from(others * x[1:]))
    return credit[np.argsort(order)]


def annealed_mix(
    rewards: ArrayLike, k: int, share: float, estimator: Estimator = "sloo_minus_one"
) -> Floats:
    """Return a standardised mix of GRPO's and PKPO's advantages, with `share` of PKPO's."""
    best_of_k = standardize(pkpo(rewards, k, estimator))
    return standardize((1 - share) * grpo(rewards) + share * best_of_k)


def annealed_share(step: int, final: float = 0.8, steps: int = 200) -> float:
    """Return PKPO's share after `step` updates: it rises evenly from 0 to `final`."""
    return final * min(1.0, step / steps)


def by_group(rewards: ArrayLike, size: int, advantage: Callable[[Floats], Floats]) -> Floats:
    """Apply `advantage` to each run of `size` rewards. A NaN is left out, and gets zero."""
    groups = np.asarray(rewards, np.float64).reshape(-1, size)
    result = np.zeros_like(groups)
    for group, advantages in zip(groups, result, strict=True):
        if (scored := np.isfinite(group)).any():
            advantages[scored] = advantage(group[scored])
    return result.reshape(-1)


def remax(rewards: ArrayLike, baselines: ArrayLike) -> Floats:
    """Return each reward less that of its prompt's greedy response.

    A NaN reward gets zero. A NaN baseline is replaced by the mean of the batch's rewards.
    """
    sampled, greedy = np.asarray(rewards, np.float64), np.asarray(baselines, np.float64)
    scored = np.isfinite(sampled)
    greedy = np.where(np.isfinite(greedy), greedy, sampled[scored].mean() if scored.any() else 0)
    return np.where(scored, sampled - np.repeat(greedy, len(sampled) // len(greedy)), 0)


def gae(
    rewards: ArrayLike, values: ArrayLike, mask: ArrayLike, gamma: float, gae_lambda: float
) -> Floats:
    """Return generalised advantage estimates; adding `values` gives the critic's targets.

    `values` and `mask` have a row per sample, with one run of True for its response. The reward
    comes with the response's last token.
    """
    inside = np.asarray(mask, np.bool_)
    now = np.where(inside, values, 0).astype(np.float64)
    last = inside & ~np.pad(inside[:, 1:], ((0, 0), (0, 1)))
    after = np.pad(now[:, 1:], ((0, 0), (0, 1)))
    result = np.where(last, np.asarray(rewards)[:, None], 0) + gamma * after - now
    for column in range(result.shape[1] - 2, -1, -1):
        result[:, column] += gamma * gae_lambda * result[:, column + 1]
    return np.where(inside, result, 0)

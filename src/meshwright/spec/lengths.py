"""The distribution of prompt or response lengths, from a cap, a mean and any quantiles."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from math import erf, exp, log, sqrt

from meshwright.spec.declaration import JobError

SIGMA = 0.8
"""The standard deviation of the logarithm of a length, as in published RL rollouts."""
_USUAL_SHARE, _USUAL_LEAST, _USUAL_MOST_SHARE = 0.25, 128, 0.75
_SIGMAS = [step / 20 for step in range(4, 33)]
"""The deviations that are tried when both a mean and quantiles have to be met."""
_SCORES = [step / 10 for step in range(-35, 51)]
"""A distribution is held as its lengths at these standard normal scores."""
_BELOW = [0.0, *((1 + erf((a + b) / 2 / sqrt(2))) / 2 for a, b in pairwise(_SCORES)), 1.0]
SHARES = [high - low for low, high in pairwise(_BELOW)]
"""The share of all sequences that each of `Lengths.tokens` stands for."""
_MIDDLES = [(low + high) / 2 for low, high in pairwise(_BELOW)]
_QUANTILE = re.compile(r"p(\d{1,3}(?:\.\d+)?)\s*[=:]\s*(\d{1,10})", re.IGNORECASE)
_PERCENTILES = (2, 10, 25, 50, 65, 75, 85, 90, 95, 98, 99)
_LONGEST_RANKS = (1, 2, 3, 5, 8, 14, 25, 100)

Quantiles = list[tuple[float, int]]
"""Pairs of a share of the sequences and the length that they do not exceed, in rising order."""


class Lengths:
    """The lengths of a batch's prompts or responses, in tokens."""

    def __init__(self, cap: int, mean: float, tokens: Sequence[float]) -> None:
        self.cap, self.mean = cap, mean
        self.tokens = tuple(tokens)
        """Lengths in rising order, with the weights `SHARES`."""

    @property
    def all_equal(self) -> bool:
        return self.tokens[0] == self.tokens[-1]

    @cached_property
    def mean_square(self) -> float:
        return self.mean**2 if self.all_equal else _average([each**2 for each in self.tokens])

    @property
    def deviation(self) -> float:
        return sqrt(max(self.mean_square - self.mean**2, 0))

    @property
    def share_at_cap(self) -> float:
        return 1 - _BELOW[bisect_left(self.tokens, self.cap - 0.5)]

    def quantile(self, share: float) -> float:
        """Return the length that this share of the sequences does not exceed."""
        return _interpolated(share, _MIDDLES, self.tokens, slope=0)

    def longest(self, count: float) -> float:
        """Return the expected length of the longest of `count` sequences."""
        below = [share ** max(count, 1) for share in _BELOW]
        chances = (high - low for low, high in pairwise(below))
        return sum(each * chance for each, chance in zip(self.tokens, chances, strict=True))


def usual_mean(cap: int) -> int:
    """Return the mean to assume for lengths of which only the cap is known.

    In published RL jobs it is about a quarter of the cap, and more than that under a low cap.
    """
    return round(max(_USUAL_SHARE * cap, min(_USUAL_LEAST, _USUAL_MOST_SHARE * cap)))


@lru_cache(maxsize=4096)
def lengths_of(name: str, cap: int, mean: int = 0, quantiles: str = "") -> Lengths:
    """Return the distribution of the `prompt` or `response` lengths that a job states.

    With the cap alone, all have that length. With a mean they are log-normal, cut off at the cap.
    Quantiles are joined by log-normal pieces. Raise JobError for figures that cannot all be true.
    """
    if mean > cap:
        raise JobError(
            ("batch", f"mean_{name}_len"),
            f"mean_{name}_len {mean} is above {name}_len {cap}",
            remedy=f"{name}_len is the cap on a {name}'s tokens; set it to your job's.",
        )
    if quantiles:
        tokens = _through(name, _parsed(name, quantiles, cap), cap, mean)
    elif mean in (0, cap):
        tokens = [float(cap)] * len(_SCORES)
    else:
        tokens = _log_normal(mean, cap)
    return Lengths(cap, mean or (_average(tokens) if quantiles else cap), tokens)


def quantiles_text(lengths: Sequence[float]) -> str:
    """Return the quantiles of observed lengths, as `response_quantiles` takes them."""
    ordered, count = sorted(lengths), len(lengths)
    # The long tail decides a rollout's time, so the longest few are all kept.
    ranks = {count * percent // 100 for percent in _PERCENTILES}
    ranks |= {count - back for back in _LONGEST_RANKS if back <= count}
    # Each length stands in the middle of its own share, or a rare long one would count twice.
    at = {round(100 * (rank + 0.5) / count, 4): ordered[rank] for rank in sorted(ranks)}
    at[100] = ordered[-1]
    return ",".join(f"p{p:.7g}={max(round(length), 1)}" for p, length in at.items())


def _average(values: Sequence[float]) -> float:
    return sum(value * share for value, share in zip(values, SHARES, strict=True))


def _interpolated(x: float, xs: Sequence[float], ys: Sequence[float], slope: float) -> float:
    """Interpolate linearly between points, and go on with `slope` beyond the outer ones."""
    after = bisect_left(xs, x)
    if after in (0, len(xs)):
        end = min(after, len(xs) - 1)
        return ys[end] + slope * (x - xs[end])
    part = (x - xs[after - 1]) / (xs[after] - xs[after - 1])
    return ys[after - 1] + part * (ys[after] - ys[after - 1])


def _log_normal(mean: int, cap: int) -> list[float]:
    """Return the log-normal lengths that have this mean once they are cut off at `cap`."""
    shape = [exp(SIGMA * score) for score in _SCORES]
    uncut = _average(shape)
    # Cut off one more of the longest each time, until the others can make up the mean.
    for last in reversed(range(len(shape))):
        median = (mean - cap * (1 - _BELOW[last + 1])) / uncut
        if median * shape[last] <= cap:
            break
        uncut -= shape[last] * SHARES[last]
    return [min(median * each, cap) for each in shape]


def _parsed(name: str, text: str, cap: int) -> Quantiles:
    key = f"{name}_quantiles"

    def refusal(problem: str, remedy: str = "") -> JobError:
        return JobError(("batch", key), f"{key} {problem}", remedy=remedy)

    found = []
    for part in text.split(","):
        match = _QUANTILE.fullmatch(part.strip())
        if not match or float(match[1]) > 100 or int(match[2]) < 1:
            remedy = "Give percentiles from p0 to p100 with their tokens, as p50=800,p99=6000."
            raise refusal(f"has {part.strip()!r}", remedy)
        if int(match[2]) > cap:
            raise refusal(f"has {match[0]}, which is above {name}_len {cap}")
        found.append((float(match[1]), int(match[2])))
    found = sorted(set(found))
    for (p, shorter), (q, longer) in pairwise(found):
        if longer < shorter or p == q:
            raise refusal(f"has p{p:g}={shorter} and p{q:g}={longer}, which contradict each other")
    return [(percent / 100, length) for percent, length in found]


def _through(name: str, quantiles: Quantiles, cap: int, mean: int) -> list[float]:
    """Return lengths that have these quantiles, and this mean unless it is zero."""
    least = [max([1, *(n for share, n in quantiles if share <= at)]) for at in _MIDDLES]
    most = [min([cap, *(n for share, n in quantiles if share >= at)]) for at in _MIDDLES]
    curve = _curve(quantiles, cap)

    def lengths(sigma: float) -> list[float]:
        bounded = zip(_SCORES, least, most, strict=True)
        return [min(max(curve(score, sigma), low), high) for score, low, high in bounded]

    if not mean:
        return lengths(SIGMA)
    _check_mean(name, quantiles, cap, mean)
    misses = {s: abs(log(_average(lengths(s)) / mean)) + abs(s - SIGMA) / 50 for s in _SIGMAS}
    tokens = lengths(min(misses, key=misses.__getitem__))
    # The rest of the way to the mean is made up within what the quantiles leave open.
    reached = _average(tokens)
    scaled = [
        min(max(n * mean / reached, a), b) for n, a, b in zip(tokens, least, most, strict=True)
    ]
    stretched = [min(2 * each, high) for each, high in zip(scaled, most, strict=True)]
    for bound in (scaled, *((stretched, most) if mean > reached else (least,))):
        gap = _average(bound) - _average(tokens)
        part = min(max((mean - _average(tokens)) / gap, 0), 1) if gap else 0
        tokens = [each + part * (end - each) for each, end in zip(tokens, bound, strict=True)]
    return tokens


def _curve(quantiles: Quantiles, cap: int) -> Callable[[float, float], float]:
    """Return the length at a normal score, given the deviation beyond the outer quantiles."""
    from statistics import NormalDist

    inner = [(share, length) for share, length in quantiles if 0 < share < 1]
    # The shortest and the longest only bound the others, and alone they suggest a median.
    bounds = {0.0: 1, 1.0: cap} | dict(quantiles)
    inner = inner or [(0.5, round((bounds[0] + bounds[1]) / 2))]
    scores = [NormalDist().inv_cdf(share) for share, _ in inner]
    logs = [log(length) for _, length in inner]
    return lambda score, sigma: exp(_interpolated(score, scores, logs, sigma))


def _check_mean(name: str, quantiles: Quantiles, cap: int, mean: int) -> None:
    steps = list(pairwise([(0.0, 1), *quantiles, (1.0, cap)]))
    low = sum((end - start) * shorter for (start, shorter), (end, _) in steps)
    high = sum((end - start) * longer for (start, _), (end, longer) in steps)
    if not low - 1 <= mean <= high + 1:
        raise JobError(
            ("batch", f"mean_{name}_len"),
            f"mean_{name}_len {mean} contradicts {name}_quantiles, which put the mean between "
            f"{low:.0f} and {high:.0f}",
            remedy="Correct one of them, or leave the mean out.",
        )

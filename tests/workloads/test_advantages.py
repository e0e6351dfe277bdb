import subprocess
import sys
from itertools import combinations
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.spec.pkpo import allowed_k
from meshwright.workloads import advantages
from meshwright.workloads.advantages import pkpo

NAN = float("nan")
# Small integers make ties.
REWARDS = st.lists(st.integers(-2, 2).map(float) | st.floats(-100, 100), min_size=1, max_size=8)


def by_definition(rewards, k, estimator):
    n = len(rewards)

    def best(subset):
        return max(rewards[j] for j in subset)

    def credit(i):
        holding = [subset for subset in combinations(range(n), k) if i in subset]
        if estimator == "sloo_minus_one":
            return sum(best(subset) - best(set(subset) - {i}) for subset in holding) / comb(n, k)
        total = sum(map(best, holding)) / comb(n, k)
        if estimator == "s":
            return total
        others = list(combinations(set(range(n)) - {i}, k))
        return total - k / (n - 1) * sum(map(best, others)) / len(others)

    return [credit(i) for i in range(n)]


@pytest.mark.parametrize("estimator", ["s", "sloo", "sloo_minus_one"])
@given(REWARDS)
def test_pkpo_equals_its_definition(estimator, rewards):
    for k in range(len(rewards) + 2):
        if k in allowed_k(len(rewards), estimator):
            expected = by_definition(rewards, k, estimator)
            assert pkpo(rewards, k, estimator) == pytest.approx(expected, abs=1e-10)
        else:
            with pytest.raises(ValueError, match=f"k is {k}, but on a group of {len(rewards)}"):
                pkpo(rewards, k, estimator)


def test_pkpo_on_a_worked_example():
    rewards = [-1, 0, 2, 5]
    assert pkpo(rewards, 2, "s") == pytest.approx([7 / 6, 7 / 6, 3 / 2, 5 / 2])
    assert pkpo(rewards, 2, "sloo") == pytest.approx([-3 / 2, -3 / 2, -13 / 18, 29 / 18])
    assert pkpo(rewards, 2, "sloo_minus_one") == pytest.approx([0, 1 / 6, 5 / 6, 7 / 3])


@pytest.mark.parametrize(("n", "k"), [(1024, 2), (1024, 512), (1024, 1023), (20_000, 10_000)])
def test_pkpo_does_not_overflow(n, k):
    rewards = np.random.default_rng(0).permutation(n)
    # The best of k of the numbers below n averages k (n + 1) / (k + 1) - 1.
    assert pkpo(rewards, k, "s").sum() == pytest.approx(k * (k * (n + 1) / (k + 1) - 1))
    # Each sample is left out once, so the baselines add up to n / (n - 1) of that.
    assert pkpo(rewards, k, "sloo").sum() == pytest.approx(-pkpo(rewards, k, "s").sum() / (n - 1))
    gain = k * (n + 1) / (k + 1) - (k - 1) * (n + 1) / k
    assert pkpo(rewards, k).sum() == pytest.approx(k * gain)


@pytest.mark.parametrize("rewards", [[], [1, NAN], [[1, 2]]])
def test_what_is_no_group_is_refused(rewards):
    with pytest.raises(ValueError, match="one group"):
        pkpo(rewards, 1, "s")


def test_grpo_and_dr_grpo():
    assert advantages.grpo([1, 2, 6]) == pytest.approx(np.array([-2, -1, 3]) / 7**0.5)
    assert advantages.dr_grpo([1, 2, 6]) == pytest.approx([-2, -1, 3])
    assert not advantages.grpo([1e9 + 0.1] * 3).any()


def test_the_mix_goes_from_grpo_to_pkpo():
    rewards = [0, 1, 2, 9]
    best = advantages.standardize(pkpo(rewards, 3))
    assert advantages.annealed_mix(rewards, 3, 0) == pytest.approx(advantages.grpo(rewards), 1e-5)
    assert advantages.annealed_mix(rewards, 3, 1) == pytest.approx(best, 1e-5)
    assert advantages.annealed_mix(rewards, 3, 0.5).std(ddof=1) == pytest.approx(1, 1e-5)
    assert [advantages.annealed_share(step) for step in (0, 100, 999)] == [0, 0.4, 0.8]


def test_failed_samples_leave_the_others_as_they_would_be_alone():
    result = advantages.by_group([1, NAN, 3, NAN, NAN, NAN], 3, advantages.dr_grpo)
    assert result.tolist() == [-1, 0, 1, 0, 0, 0]
    assert advantages.remax([1, NAN, 2, 6], [0.5, NAN]).tolist() == [0.5, 0, -1, 3]


@given(
    st.lists(st.floats(-5, 5), min_size=1, max_size=6),
    st.floats(-5, 5),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_gae_is_the_discounted_sum_of_errors(values, reward, gamma, gae_lambda):
    targets = [gamma * value for value in values[1:]] + [reward]
    errors = np.subtract(targets, values)
    expected = [
        sum((gamma * gae_lambda) ** i * error for i, error in enumerate(errors[start:]))
        for start in range(len(values))
    ]
    mask = [[False, *[True] * len(values), False], [False] * (len(values) + 2)]
    result = advantages.gae([reward, NAN], [[9, *values, 9]] * 2, mask, gamma, gae_lambda)
    assert result[0] == pytest.approx([0, *expected, 0], abs=1e-9)
    assert not result[1].any()


def test_advantages_and_reward_workers_need_no_torch():
    modules = "meshwright.workloads.advantages, meshwright.workloads.rewards"
    code = (
        f"import sys, {modules}, meshwright.workloads.reward_program; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

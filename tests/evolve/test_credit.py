import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.engines.evolve.settings import read_settings
from meshwright.workloads.advantages import pkpo
from meshwright.workloads.evolve.credit import entropic, step_advantages


def test_a_group_has_one_sample_from_each_island():
    rewards = np.array([-1, 1, 0, 1, 2, np.nan, 5, 1])
    found = step_advantages(rewards, read_settings({"islands": 4, "groups": 2}), 1)
    assert found[::2] == pytest.approx([0, 1 / 6, 5 / 6, 7 / 3]) and not found[1::2].any()


def test_k_moves_evenly_to_its_end():
    rewards, settings = (
        np.array([-1.0, 0, 2, 5]),
        read_settings({"k": 4, "k_end": 2, "k_steps": 10}),
    )
    for step, k in ((1, 4), (6, 3), (11, 2), (99, 2)):
        assert step_advantages(rewards, settings, step) == pytest.approx(pkpo(rewards, k))


@given(st.lists(st.integers(-100, 500), min_size=3, max_size=16, unique=True))
def test_entropic_shares_lie_ln_2_from_even_ones(values):
    rewards = np.array(values) / 100
    weights = 1 + step_advantages(
        rewards, read_settings({"islands": len(values), "advantage": "entropic"}), 1
    )
    assert weights.mean() == pytest.approx(1) and (np.diff(weights[np.argsort(rewards)]) >= 0).all()
    assert np.mean(weights * np.log(weights + 1e-300)) == pytest.approx(np.log(2))


def test_entropic_copes_with_ties():
    assert entropic(np.array([5.0, 5, 5, 0])) == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])
    assert not entropic(np.array([2.0, 2])).any()

"""Over random models and clusters, an export obeys its engine and means the planned layout."""

import random
import sys

import pytest
from engines import hf_readers, readers, rl_readers
from engines.asking import ask, assert_accepted
from engines.cases import EXPORTERS, HUGGING_FACE, RL, assert_conveyed, random_job, random_plan
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.base.errors import MeshwrightError
from meshwright.engines import find_engine
from meshwright.plan.planner import plan_job
from meshwright.spec.flows import build_flow


def read_back(name, plan):
    gpus = max(placement.span.stop for placement in plan.calls.values())
    export = find_engine(name).export(plan)
    module = rl_readers if name in RL else hf_readers if name in HUGGING_FACE else readers
    reader = getattr(module, name.replace("-", "_"))
    assert_conveyed(reader(export, gpus, plan.cluster.gpus_per_node), plan)


@pytest.mark.parametrize("name", EXPORTERS)
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_any_plan_in_the_space_is_conveyed(name, seed):
    read_back(name, random_plan(name, random.Random(seed)))


@pytest.mark.parametrize("name", EXPORTERS)
def test_the_planners_own_plans_are_conveyed(name):
    engine, rng, planned = find_engine(name), random.Random(1), 0
    for _ in range(12):
        job = random_job(name, rng)
        try:
            plan = plan_job(job, space=engine.space(build_flow(job), job.cluster), time_limit_s=0.5)
        except MeshwrightError:
            continue
        read_back(name, plan)
        planned += 1
    assert planned >= 6


def test_deepspeed_itself_accepts_the_configurations(tmp_path):
    rng = random.Random(2)
    plans = [random_plan("deepspeed", rng) for _ in range(100)]
    assert_accepted(plans, ask(sys.executable, "deepspeed", plans, lambda _: {}, tmp_path))

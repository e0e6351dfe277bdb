from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.base.errors import InputError
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flows import FLOWS, build_flow
from meshwright.spec.job import Batch, Job, Pin, WrittenCall

JOB = Job(resolve_model("llama-3-8b"), Cluster(find_device("h100"), 16, 8))


def flow(name, **changes):
    return build_flow(replace(JOB, flow=name, **changes))


def test_ppo_edges_follow_from_its_data():
    ppo = flow("ppo")
    scores = {"actor_generate", "reward_score", "reference_score", "critic_score"}
    assert set(ppo.call("actor_train").after) == set(ppo.call("critic_train").after) == scores
    assert ppo.call("actor_generate").after_previous == ("actor_train",)
    assert ppo.call("critic_score").weights_from == "critic_train"
    assert ppo.call("reference_score").weights_from is None


def test_one_step_off_training_waits_only_for_the_previous_samples():
    train = flow("async-grpo").call("actor_train")
    assert train.after == ("reference_score",)
    assert set(train.after_previous) == {"actor_generate", "reward_score"}


def test_sequences_per_call():
    batch = Batch(global_batch=32, samples_per_prompt=4)
    assert {call.global_batch for call in flow("grpo", batch=batch).calls} == {128}
    assert flow("remax", batch=batch).call("greedy_generate").global_batch == 32
    assert flow("dpo", batch=Batch(per_gpu=2)).call("actor_train").global_batch == 64


def test_without_a_reward_model_training_still_waits_for_the_greedy_samples():
    remax = flow("remax", without=("reward",))
    assert set(remax.call("actor_train").after) == {"sample_generate", "greedy_generate"}


def test_models_differ_per_call_and_only_frozen_ones_are_offloaded():
    ppo = flow("ppo", models={"critic": resolve_model("qwen2.5-7b")}, offload=True)
    assert {c.name for c in ppo.calls if c.model != JOB.model} == {"critic_score", "critic_train"}
    assert {c.name for c in ppo.calls if c.offload} == {"reward_score", "reference_score"}


@given(st.sampled_from(list(FLOWS)), st.integers(1, 3000), st.integers(1, 6))
def test_the_default_batch_suits_any_count_of_gpus(name, gpus, minibatches):
    made = flow(name, cluster=replace(JOB.cluster, gpus=gpus), batch=Batch(minibatches=minibatches))
    assert all(c.global_batch % (gpus * minibatches) == 0 for c in made.calls if c.kind == "train")


def call(name, reads=(), writes=(), kind="inference"):
    return WrittenCall(name, kind, reads=reads, writes=writes)


def test_a_written_flow_may_list_its_calls_in_any_order():
    made = flow((call("b", ("x",), kind="train"), call("a", ("data",), ("x",))))
    assert [c.name for c in made.calls] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("grop", {}, "Did you mean 'grpo'"),
        ((call("a", ("y",), ("x",)), call("b", ("x",), ("y",))), {}, "cycle: a -> b -> a"),
        ((call("a", (), ("samples",)), call("b", ("sample",))), {}, "'sample', which no call"),
        ((call("a", (), ("x",)), call("b", (), ("x",))), {}, "both a and b write 'x'"),
        ((call("a"), call("a")), {}, "two calls are named"),
        (tuple(call(f"c{n}") for n in range(33)), {}, "1 to 32 calls"),
        ("grpo", {"models": {"critic": JOB.model}}, "no call uses the model 'critic'"),
        ("ppo", {"pins": {"actor_trian": Pin()}}, "Did you mean 'actor_train'"),
        ("train", {"batch": Batch(samples_per_prompt=4)}, "generates nothing"),
        ("ppo", {"batch": Batch(seq_len=100, prompt_len=60, response_len=60)}, "seq_len 100"),
        ("ppo", {"batch": Batch(global_batch=8, per_gpu=1)}, "Keep one"),
    ],
)
def test_a_bad_flow_is_named(name, changes, words):
    with pytest.raises(InputError, match=words):
        flow(name, **changes)

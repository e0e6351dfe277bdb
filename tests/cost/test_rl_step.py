import csv
import io
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from meshwright.base.units import GIB
from meshwright.cli import main
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.cost.rl.regimes import step_seconds
from meshwright.cost.rl_step import estimate_step
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import Layout
from meshwright.spec.placement import Placement
from meshwright.spec.quantisation import named_quantisation

CLUSTER = Cluster(find_device("h100"), 8, 8)
MODEL = resolve_model("qwen3-8b")
BATCH = Batch(128, prompt_len=512, response_len=4096, mean_response_len=800)
AT_CAPS = replace(BATCH, mean_prompt_len=512, mean_response_len=4096)
FSDP = Layout(dp=8, zero=3, micro_batch=2, recompute="full")
MEGATRON = Layout(dp=4, tp=2, zero=1, micro_batch=2)
HEADER = (
    "id,flow,engine,model,gpus,prompts,samples_per_prompt,prompt_len,response_len,"
    "mean_response_len,rollout_tp,zero,max_tokens_per_gpu,recompute"
)


def flow_of(model=MODEL, batch=BATCH, **options):
    return build_flow(Job(model, CLUSTER, "grpo", batch=batch, without=("reward",), **options))


def step(engine="verl", trainer=FSDP, **options):
    scoring = replace(trainer, zero=3 * (trainer.zero == 3), recompute="none")
    rollout = Layout(dp=8, micro_batch=128, memory_percent=60)
    layouts = {"actor_generate": rollout, "reference_score": scoring, "actor_train": trainer}
    placements = {name: Placement(0, layout) for name, layout in layouts.items()}
    return estimate_step(flow_of(**options), CLUSTER, placements, framework=engine)


def test_the_actor_scores_its_samples_unless_told_not_to():
    usual, without = step(), step(recompute_logprobs=False)
    assert 0.2 < usual.phases["logprob_s"] / usual.phases["train_s"] < 0.4
    assert usual.step_s - without.step_s == pytest.approx(usual.phases["logprob_s"])


def test_verl_without_packing_computes_both_caps():
    full = step(batch=AT_CAPS).phases["train_s"]
    assert step(packing=False).phases["train_s"] == pytest.approx(full)
    assert step("nemo-rl", packing=False).phases["train_s"] < 0.7 * full


def test_uneven_lengths_cost_a_pipeline_more_than_a_token_budget_lets_them():
    def waiting_s(**options):
        found = step(trainer=Layout(pp=8, zero=1), **options)
        return sum(t.seconds for t in found.terms if t.part == "imbalance")

    assert waiting_s(batch=AT_CAPS) == 0
    assert waiting_s() > 3 * waiting_s(token_budget=8192) > 0


def test_a_sleeping_trainer_moves_its_state_to_the_host_and_pays_for_that():
    awake, asleep = step(trainer=MEGATRON), step(trainer=MEGATRON, offload_trainer=True)
    assert asleep.calls["actor_train"].static_bytes < 5 * GIB
    assert awake.calls["actor_train"].static_bytes > 30 * GIB
    assert asleep.host_bytes > 12 * MODEL.parameters > awake.host_bytes
    assert asleep.step_s > awake.step_s
    assert step("slime", MEGATRON).calls["actor_train"].static_bytes < 5 * GIB


def test_each_engine_keeps_its_reference_in_its_own_way():
    def held(engine, trainer=FSDP, **options):
        return step(engine, trainer, **options).calls["reference_score"]

    assert held("verl").static_bytes == held("slime", MEGATRON).static_bytes == 0
    assert held("verl", MEGATRON).static_bytes == pytest.approx(MODEL.parameters, rel=0.01)
    assert held("verl", MEGATRON, lora_rank=8).static_bytes == 0
    assert held("areal").active_bytes == 0


def test_frozen_weights_have_the_width_in_which_they_are_loaded():
    def actor_bytes(**options):
        return step(lora_rank=8, **options).calls["actor_train"].static_bytes

    added = actor_bytes(frozen_dtype="fp32") - actor_bytes()
    assert added == pytest.approx(2 * MODEL.parameters / 8, rel=0.02)
    quantised = replace(MODEL, quantisation=named_quantisation("nf4"))
    plain, small = (step(trainer=MEGATRON, model=model) for model in (MODEL, quantised))
    assert small.calls["reference_score"] == plain.calls["reference_score"]


def test_oversampling_rewards_and_tools_lengthen_only_the_rollout():
    usual = step()
    assert step(reward_s=7.0).step_s == pytest.approx(usual.step_s + 7)
    more, tools = step(oversample=3.0), step(turns=5.0, tool_s=2.0)
    assert 1.2 < more.phases["generate_s"] / usual.phases["generate_s"] < 3
    assert tools.phases["generate_s"] > usual.phases["generate_s"] + 4 * 2
    assert more.phases["train_s"] == tools.phases["train_s"] == usual.phases["train_s"]
    assert step(oversample=3.0, partial_rollout=True).step_s < more.step_s


def test_layouts_of_both_backends_are_priced_together_as_each_is_alone():
    call, layouts = flow_of().call("actor_train"), [FSDP, MEGATRON, replace(FSDP, micro_batch=4)]
    together = estimate(call, CLUSTER, Layouts.of(layouts), framework="verl")
    for row, layout in enumerate(layouts):
        alone = estimate(call, CLUSTER, Layouts.of([layout]), framework="verl")
        for name in ("time_s", "static_bytes", "reserved_bytes"):
            assert getattr(together, name)[row] == pytest.approx(getattr(alone, name)[0])


def test_a_step_lies_between_its_longer_side_and_both_and_grows_with_each():
    rng = random.Random(0)
    for _ in range(200):
        call = replace(
            flow_of().calls[-1],
            regime="async",
            staleness=rng.choice((0, 0.3, 1, 4)),
            minibatches=rng.choice((1, 2, 16)),
        )
        times = np.array([rng.uniform(1, 100) for _ in range(3)])
        step_s = step_seconds(call, *times)
        assert max(times[:2]) + times[2] <= step_s <= times.sum() + 1e-9
        assert all(step_seconds(call, *(times + more)) >= step_s for more in np.eye(3))


def estimates(path, *flags):
    done = CliRunner().invoke(main, ["estimate", "--runs", str(path), *flags])
    assert done.exit_code == 0, done.output
    return list(csv.DictReader(io.StringIO(done.stdout)))


def row(name, model="qwen3-8b", mean=800):
    return f"{name},grpo,verl,{model},8,128,8,512,4096,{mean},1,3,8192,full"


def test_a_table_mixes_whole_steps_with_single_calls(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text(f"{HEADER}\n{row('rl')}\ncall,,,qwen3-8b,8\n")
    whole, call = estimates(path)
    assert (whole["id"], call["id"], call["generate_s"]) == ("rl", "call", "")
    wanted = step(token_budget=8192).phases
    for phase in ("logprob_s", "reference_s", "train_s", "sync_s"):
        assert float(whole[phase]) == pytest.approx(wanted[phase], rel=1e-4)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("rollout_gpus,colocated", "8,0", "leaves none of 8"),
        ("staleness", "1", "Give rollout_gpus"),
        ("gpu_memory_utilization", "60", "gpu_memory_utilization is 60"),
        ("train_s", "-1", "train_s is -1"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, column, value, message):
    path = tmp_path / "runs.csv"
    path.write_text(f"{HEADER},{column}\n{row('a')},{value}\n")
    done = CliRunner().invoke(main, ["estimate", "--runs", str(path)])
    assert done.exit_code == 2 and "runs.csv:2" in done.output and message in done.output


@pytest.mark.parametrize(
    ("model", "slower"),
    [
        ("qwen3-8b", {"generate_s": 1.6, "train_s": 0.8}),
        ("qwen3-4b", {"step_s": 1.5, "generate_s": 1.5, "train_s": 1.5}),
    ],
)
def test_calibrating_on_one_job_corrects_others(tmp_path, model, slower):
    others, measured, profile = (tmp_path / name for name in ("a.csv", "b.csv", "profile.json"))
    others.write_text(f"{HEADER}\n{row('a')}\n{row('b', model, 1200)}\n")
    before = estimates(others)
    times = ",".join(str(float(before[0][name]) * ratio) for name, ratio in slower.items())
    measured.write_text(f"{HEADER},{','.join(slower)}\n{row('a')},{times}\n")
    done = CliRunner().invoke(main, ["calibrate", str(measured), "--out", str(profile), "--json"])
    assert json.loads(done.stdout)["runs"] == 1
    after = estimates(others, "--profile", str(profile))
    for name, ratio in slower.items():
        assert float(after[1][name]) / float(before[1][name]) == pytest.approx(ratio, rel=0.1)


def test_a_job_is_priced_with_its_own_server():
    usual, sglang = step().phases, step("verl+sglang").phases
    assert step("verl+vllm").phases == step("verl+another").phases == usual
    assert sglang["generate_s"] != usual["generate_s"] and sglang["train_s"] == usual["train_s"]


def test_weights_updated_in_flight_hide_part_of_the_tail_under_nemo_rl():
    def rollout_s(**options):
        return step("nemo-rl", regime="async", staleness=1, **options).phases["generate_s"]

    assert rollout_s() < 0.9 * rollout_s(partial_rollout=False)

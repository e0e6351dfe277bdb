"""The options that trade memory in FSDP and ZeRO training, and the host memory that limits some."""

import json
import random
from dataclasses import replace

import pytest
from click.testing import CliRunner

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.units import GIB
from meshwright.cli import main
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.plan.host_limit import checked_host_bytes
from meshwright.plan.infeasible import NothingFits
from meshwright.plan.planner import plan_job
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flow import Call
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.layout import Layout
from meshwright.spec.placement import Placement, Plan

NODE = Cluster(find_device("h100"), 8, 8)
MODEL = resolve_model("llama-3-8b")
SHARD = MODEL.parameters / 8


def cost(framework="deepspeed", layout=None, **options):
    call = Call("train", "train", MODEL, 512, 4096, **options)
    layouts = Layouts.of([layout or Layout(dp=8, zero=3)])
    return estimate(call, NODE, layouts, framework=framework)


def estimated(words):
    done = CliRunner().invoke(main, ["estimate", *words.split(), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_update_can_be_the_peak_of_zero_2():
    found = estimated(
        "--model qwen3-32b --device h200 --gpus 8 --zero 2 --micro-batch 1 --batch 8 "
        "--seq-len 1024 --recompute full --framework deepspeed"
    )
    assert found["verdict"] != "fits" and found["memory_parts"]["optimizer_step"] > 15 * GIB


def test_a_fused_loss_lets_long_sequences_fit():
    job = (
        "--model qwen2.5-7b --gpus 8 --zero 3 --micro-batch 2 --batch 128 --seq-len 32768 "
        "--recompute full --framework deepspeed"
    )
    assert estimated(job)["limit"] == "device memory"
    assert estimated(f"{job} --fused-loss")["verdict"] == "fits"


def test_a_large_micro_batch_fits_by_its_real_lengths_or_a_token_budget():
    job = (
        "--model qwen2.5-32b --flow grpo --without reward --gpus 4 --batch 180 "
        "--samples-per-prompt 5 --prompt-len 512 --lora-rank 32 --call actor_train --cp 2 --zero 3 "
        "--micro-batch 90 --recompute full --framework fsdp --mean-response-len 300"
    )
    assert estimated(f"{job} --mean-prompt-len 100")["fits"]
    assert estimated(f"{job} --token-budget 16384")["fits"]
    assert not estimated(f"{job} --mean-prompt-len 100 --no-packing")["fits"]


def test_an_offloaded_optimizer_can_overfill_the_host():
    job = (
        "--model qwen2.5-32b --device h100-96gb --gpus 1 --zero 3 --micro-batch 1 --batch 1 "
        "--seq-len 1024 --offload-optimizer --recompute full --framework deepspeed"
    )
    found = estimated(job)
    assert (found["limit"], found["verdict"]) == ("host memory", "does_not_fit")
    assert "gradients" in found["host_parts"] and "gradients" not in found["memory_parts"]
    assert estimated(f"{job} --host-memory 1TB")["verdict"] == "fits"


@pytest.mark.parametrize(
    ("optimizer", "moment_bytes"), [("adamw", 8), ("adamw_8bit", 2.03), ("muon", 4.52)]
)
def test_an_optimizer_keeps_its_own_moments(optimizer, moment_bytes):
    state = cost("fsdp", optimizer=optimizer).memory_parts["optimizer"][0]
    assert state == pytest.approx(moment_bytes * SHARD, rel=0.005)


def test_qlora_packs_the_layers_and_takes_time_to_widen_them():
    plain, packed = cost(lora_rank=16), cost(lora_rank=16, qlora=True)
    ends = 2 * MODEL.vocab * MODEL.hidden
    expected = ((MODEL.parameters - ends) * 4.127 / 8 + 2 * ends) / 8
    assert packed.memory_parts["weights"][0] == pytest.approx(expected, rel=0.001)
    assert packed.time_parts["matmul"][0] > plain.time_parts["matmul"][0]


def test_fsdp_offloads_its_weights_too_and_deepspeed_only_when_asked():
    assert cost("fsdp", offload=True).static_bytes[0] == 0
    assert cost("fsdp", offload=True).host_bytes[0] == pytest.approx(16 * SHARD, rel=0.02)
    assert cost(offload=True).static_bytes[0] == pytest.approx(2 * SHARD)
    assert cost(offload=True, offload_parameters=True).static_bytes[0] == 0


def test_offloaded_activations_leave_the_device_and_cost_time():
    kept, moved = cost(), cost(offload_activations=True)
    assert moved.host_bytes[0] == pytest.approx(kept.memory_parts["activations"][0])
    assert moved.reserved_bytes[0] < kept.reserved_bytes[0] - 20 * GIB
    assert moved.time_s[0] > kept.time_s[0]


def test_compiling_helps_only_layers_that_are_plain_pytorch():
    assert cost(compile=True).time_s[0] < cost().time_s[0]
    assert cost(compile=True).reserved_bytes[0] < cost().reserved_bytes[0]
    assert cost("megatron", compile=True).time_s[0] == cost("megatron").time_s[0]
    assert cost("torchtitan", compile=False).time_s[0] == cost("torchtitan-eager").time_s[0]


def test_packed_memory_lies_between_the_mean_lengths_and_the_longest():
    rng = random.Random(0)
    for _ in range(30):
        size, mean = rng.choice((1, 2, 8, 64)), rng.randint(1, 4096)
        layout = Layout(dp=8, zero=3, micro_batch=size)
        packed, padded = (
            cost("fsdp", layout, mean_seq_len=mean, packing=on) for on in (True, False)
        )
        share = packed.memory_parts["activations"][0] / padded.memory_parts["activations"][0]
        assert max(mean / 4096, 1 / size) <= share * 1.1 and share <= 1.1
        assert packed.reserved_bytes[0] <= padded.reserved_bytes[0]
        assert packed.time_s[0] <= padded.time_s[0]


def test_a_token_budget_stands_for_the_micro_batch():
    budgeted, counted = cost(token_budget=8192), cost(layout=Layout(dp=8, zero=3, micro_batch=2))
    assert budgeted.time_s[0] == pytest.approx(counted.time_s[0])
    assert budgeted.reserved_bytes[0] == pytest.approx(counted.reserved_bytes[0])


def test_shorter_prompts_shorten_generation():
    def seconds(**lengths):
        job = Job(MODEL, NODE, "grpo", batch=Batch(prompt_len=4096, **lengths))
        layouts = Layouts.of([Layout(dp=8, micro_batch=8)])
        return estimate(build_flow(job).calls[0], NODE, layouts).time_parts["prefill"][0]

    assert seconds(mean_prompt_len=512) < seconds(mean_prompt_len=4096) / 4


def test_no_fsdp_group_beats_the_free_plan():
    cluster = replace(NODE, gpus=1024)
    job = Job(
        resolve_model("qwen3-1.7b"),
        cluster,
        batch=Batch(1024),
        all_gpus=True,
        pins={"*": Pin(zero=3, pp=1)},
    )
    free = plan_job(job, use_cache=False)
    assert free.calls["train"].layout.fsdp_group
    for group in (0, 8, 32):
        pins = {"*": Pin(zero=3, pp=1, fsdp_group=group)}
        assert (
            plan_job(replace(job, pins=pins), use_cache=False).iteration_s
            > free.iteration_s / 1.011
        )


def test_the_planner_keeps_within_host_memory():
    job = Job(MODEL, replace(NODE, host_memory_bytes=200 * GIB), offload_optimizer=True)
    assert 100 * GIB < plan_job(job, use_cache=False).host_bytes <= 180 * GIB
    small = replace(job, cluster=replace(NODE, host_memory_bytes=100 * GIB))
    with pytest.raises(NothingFits, match=r"of host memory on a node, where 90\.0 GiB") as error:
        plan_job(small, use_cache=False)
    assert error.value.fewest_gpus() == 16


def test_calls_on_one_node_share_its_host_memory():
    cluster = replace(NODE, host_memory_bytes=140 * GIB)
    flow = build_flow(Job(MODEL, cluster, "dpo", offload=True, offload_optimizer=True))
    calls = {call.name: Placement(0, Layout(dp=8, zero=3)) for call in flow.calls}
    with pytest.raises(MeshwrightError, match="reference_score and actor_train together need"):
        checked_host_bytes(Plan(calls, tuple(calls)), flow, cluster, "", None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"qlora": True}, "no adapters"),
        ({"token_budget": 8192, "packing": False}, "packing is off"),
        ({"token_budget": 100}, "cannot hold a sequence"),
        ({"offload_parameters": True, "pins": {"*": Pin(zero=2)}}, "needs zero 3"),
        ({"pins": {"*": Pin(fsdp_group=4, zero=0)}}, "no meaning with zero 0"),
        ({"batch": Batch(seq_len=64, mean_seq_len=65)}, "above seq_len 64"),
        ({"batch": Batch(mean_prompt_len=5)}, "generates nothing"),
        ({"flow": "grpo", "batch": Batch(mean_seq_len=5)}, "Give mean_prompt_len"),
        ({"flow": "grpo", "batch": Batch(mean_prompt_len=2000)}, "above prompt_len 1024"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        plan_job(Job(MODEL, NODE, **options), use_cache=False)

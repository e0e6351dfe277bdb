"""Megatron's graphs, overlapped all-to-all, packing and hybrid sharding, and LoRA under Bridge."""

from dataclasses import replace

import pytest
from engines import readers
from engines.cases import by_hand, job
from engines.test_megatron_options import DENSE, MEGATRON, SPARSE, cost, exported

from meshwright.base.errors import InputError
from meshwright.engines import Role, find_engine
from meshwright.spec.job import Batch
from meshwright.spec.layout import Layout

OVERLAP = "overlap-moe-expert-parallel-comm"
BRIDGE = find_engine("megatron-bridge")


def with_settings(drawn, **settings):
    role = Role("", settings=settings)
    return MEGATRON.prepare(MEGATRON.apply_settings(drawn, role, {})[0], settings)


@pytest.mark.parametrize(
    ("change", "graphs", "overlap"),
    [
        ({}, True, True),
        ({"recompute": "full"}, False, True),
        ({"dp": 32, "pp": 2}, True, False),
        ({"dp": 32, "pp": 2, "vpp": 2}, True, True),
        ({"zero": 3}, False, False),
    ],
)
def test_graphs_and_the_overlap_are_priced_exactly_where_they_are_exported(change, graphs, overlap):
    case = SPARSE[0], replace(SPARSE[1], **change)
    flags, time_s = exported(*case), cost(*case).time_s
    assert ("cuda-graph-impl" in flags, OVERLAP in flags) == (graphs, overlap)
    assert (time_s < cost(*case, training_graphs=False).time_s) == graphs
    assert (time_s < cost(*case, ep_overlap=False).time_s) == overlap


def test_a_setting_that_excludes_the_overlap_switches_the_default_off():
    assert with_settings(job(SPARSE[0])).ep_overlap
    assert not with_settings(job(SPARSE[0]), moe_shared_expert_overlap=True).ep_overlap


def test_an_fp8_recipe_counts_only_in_fp8():
    assert with_settings(job(), fp8_recipe="blockwise").fp8_recipe is None
    assert with_settings(job(dtype="fp8"), fp8_recipe="blockwise").fp8_recipe == "blockwise"
    recipes = "delayed", "tensorwise", "blockwise"
    delayed, tensorwise, blockwise = (cost(*DENSE, dtype="fp8", fp8_recipe=r) for r in recipes)
    assert delayed.time_s < tensorwise.time_s < blockwise.time_s


def test_a_mean_length_switches_packing_on():
    drawn = job(flow="sft", batch=Batch(global_batch=64, seq_len=4096, mean_seq_len=500))
    layouts = {"*": Layout(dp=4, tp=2, zero=1)}
    flags = readers.flags(MEGATRON.export(by_hand("megatron", drawn, layouts)).args)
    assert flags["max-seqlen-per-dp-cp-rank"] == 4096 and flags["use-varlen-dataset"]
    assert not flags.keys() & {"sft", "tp-comm-overlap"}
    with pytest.raises(InputError, match="without packing"):
        MEGATRON.export(by_hand("megatron", replace(drawn, packing=False), layouts))
    assert with_settings(job(), use_varlen_dataset=True).token_budget


def test_hybrid_sharding_counts_the_groups():
    flags = exported(SPARSE[0], replace(SPARSE[1], fsdp_group=16))
    assert flags["num-distributed-optimizer-instances"] == 4
    with pytest.raises(InputError, match="experts' 4 replicas"):
        exported(SPARSE[0], replace(SPARSE[1], fsdp_group=8))


def test_bf16_gradients_are_widened_for_the_step():
    case = "llama-3-70b", Layout(tp=8, pp=8, zero=1, recompute="full")
    parts = cost(*case, grad_dtype="bf16").memory_parts
    assert parts["optimizer_step"] == 2 * parts["gradients"]


def test_lora_goes_to_bridge_which_finds_the_models_recipe():
    drawn, layouts = job("qwen3-0.6b", "sft", lora_rank=8), {"*": Layout(dp=8, zero=1)}
    plan = by_hand("megatron-bridge", drawn, layouts)
    with pytest.raises(InputError) as refused:
        MEGATRON.export(plan)
    assert "megatron-bridge" in refused.value.remedy
    assert {"--model=qwen3_600m", "--mode=lora", "peft.dim=8"} <= set(BRIDGE.export(plan).args)
    own = BRIDGE.export(plan, {"recipe": "mine_peft_config"}).args
    assert "--recipe=mine_peft_config" in own and "--model=qwen3_600m" not in own
    assert "--model=other" in BRIDGE.export(plan, {"model": "other"}).args
    unknown = BRIDGE.export(by_hand("megatron-bridge", job("mistral-7b", "sft"), layouts))
    assert "Add your own recipe" in unknown.notes[-1]

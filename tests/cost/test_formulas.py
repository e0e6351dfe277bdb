from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.base.units import GIB
from meshwright.cost.estimate import CHUNK_ROWS, estimate, usable_bytes
from meshwright.cost.flops import forward_flops, train_flops
from meshwright.cost.frameworks import FRAMEWORKS, framework_key
from meshwright.cost.layouts import Layouts
from meshwright.cost.moves import move_rates, moved_bytes
from meshwright.experiments.calibration.observations import Observation, RunColumns
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import DEVICES
from meshwright.spec.flow import Call
from meshwright.spec.hf_config import config_from_model
from meshwright.spec.layout import RECOMPUTE, Layout

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NAMES = ("llama-3-8b", "gpt-3-175b", "mixtral-8x7b", "kimi-k2.5", "gpt-oss-20b", "vit-huge")
MODELS = [resolve_model(name) for name in NAMES]
TRAIN = Call("train", "train", MODELS[0], 256, 4096)
GENERATE = Call("generate", "generate", MODELS[0], 64, 2048, 1024)


def cost(call=TRAIN, device="h100", framework="", switches=None, network_gbps=None, **layout):
    layouts = Layouts.of([Layout(**layout)])
    cluster = Cluster(DEVICES[device], int(layouts.gpus[0]), 8, network_gbps)
    return estimate(call, cluster, layouts, framework=framework, switches=switches)


@st.composite
def cases(draw, kinds=("train", "inference", "generate")):
    def among(*values):
        return draw(st.sampled_from(values))

    kind = among(*kinds)
    model = among(*MODELS[: -1 if kind == "generate" else None])
    dp, tp, pp, cp = among(1, 2, 3, 8, 256), among(1, 2, 8), among(1, 2, 5, 16), among(1, 1, 4)
    layout = Layout(
        dp=dp,
        tp=tp,
        pp=pp,
        vpp=among(1, 2) if pp > 1 else 1,
        cp=cp,
        ep=among(*(n for n in (1, 2, 8) if max(model.experts, 1) % n == dp * tp * cp % n == 0)),
        zero=among(0, 1, 2, 3) if kind == "train" else among(0, 3),
        micro_batch=among(1, 2, 8),
        recompute=among(*RECOMPUTE) if kind == "train" else "none",
    )
    seq_len = model.fixed_seq_len or among(64, 4096, 131072)
    response = seq_len // 2 if kind == "generate" else 0
    call = Call(
        kind,
        kind,
        model,
        dp * among(16, 64),
        seq_len,
        response,
        among(0, response // 4),
        dtype=among("bf16", "fp32", "fp8"),
        offload=among(False, True),
        lora_rank=among(0, 0, 16),
    )
    cluster = Cluster(DEVICES[among(*DEVICES)], layout.gpus, among(4, 8))
    return Observation("case", call, cluster, layout, among(*FRAMEWORKS))


def estimated(case, *layouts):
    many = Layouts.of(layouts or [case.layout])
    return estimate(case.call, case.cluster, many, framework=case.framework)


@given(cases())
def test_every_part_is_a_sound_number(case):
    found = estimated(case)
    for part in (*found.time_parts.values(), *found.memory_parts.values()):
        assert np.isfinite(part[0]) and part[0] >= -1e-9 * found.time_s[0]
    assert 0 <= found.static_bytes[0] <= found.allocated_bytes[0] < found.reserved_bytes[0]
    assert found.fits[0] == (found.reserved_bytes[0] <= usable_bytes(case.cluster))


@given(cases(kinds=("train", "inference")))
def test_no_layout_beats_the_devices_peak_or_loses_weights(case):
    call, device, found = case.call, case.cluster.device, estimated(case)
    passes = 1 if call.kind == "inference" else 2 if call.lora_rank else 3
    flops = passes * call.global_batch * forward_flops(call.model, call.seq_len, causal=True)
    peak = 1e12 * max(device.bf16_tflops, device.fp8_tflops * (call.dtype == "fp8"))
    assert device.vendor == "cpu" or found.time_s[0] > flops / (peak * case.layout.gpus)
    weights = moved_bytes(call) if call.model.quantisation else 2 * call.model.parameters
    assert (found.reserved_bytes[0] + found.host_bytes[0]) * case.layout.gpus > weights


@given(st.lists(cases(), min_size=2, max_size=5))
def test_a_table_of_cases_gets_what_each_gets_alone(rows):
    together = RunColumns(rows).predict()
    for index, row in enumerate(rows):
        alone = estimated(row)
        assert together.time_s[index] == pytest.approx(alone.time_s[0], rel=1e-9)
        assert together.reserved_bytes[index] == pytest.approx(alone.reserved_bytes[0], rel=1e-9)


@given(cases(kinds=("train",)))
def test_recomputation_trades_time_for_memory(case):
    found = estimated(case, *(replace(case.layout, recompute=how) for how in ("none", "full")))
    assert found.time_s[1] > found.time_s[0]
    if case.call.model.layers >= 4 * case.layout.pp:
        assert found.reserved_bytes[1] < found.reserved_bytes[0]


@given(cases())
def test_more_work_never_takes_less_time(case):
    more = replace(case, call=replace(case.call, global_batch=2 * case.call.global_batch))
    assert estimated(more).time_s[0] > estimated(case).time_s[0]


def test_layouts_past_one_chunk_get_the_same_estimates():
    few = Layouts.of([Layout(dp=8, zero=3), Layout(dp=2, tp=2, pp=2)])
    rows = np.repeat([0, 1], [CHUNK_ROWS, 5])
    cluster = Cluster(DEVICES["h100"], 8, 8)
    many, each = estimate(TRAIN, cluster, few.take(rows)), estimate(TRAIN, cluster, few)
    np.testing.assert_allclose(many.time_s, each.time_s[rows])
    np.testing.assert_allclose(many.active_bytes, each.active_bytes[rows])


def test_flops_equal_what_pytorch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForCausalLM

    model = resolve_model({"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "vocab": 300})
    config = AutoConfig.for_model(**config_from_model(model))
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        built(torch.zeros(1, 48, dtype=torch.long)).logits.sum().backward()
    assert train_flops(model, 48) == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(("zero", "per_parameter"), [(0, 18), (1, 6 + 12 / 8), (2, 2 + 16 / 8)])
def test_zero_shards_the_states_stage_by_stage(zero, per_parameter):
    static = cost(framework="megatron", dp=8, zero=zero).static_bytes[0]
    assert static == pytest.approx(per_parameter * TRAIN.model.parameters, rel=1e-4)


def test_hybrid_sharding_holds_more_and_spares_a_slow_network():
    options = {"dp": 64, "zero": 3, "network_gbps": 100}
    full, hybrid = cost(**options), cost(fsdp_group=8, **options)
    assert hybrid.static_bytes[0] == pytest.approx(8 * full.static_bytes[0])
    assert hybrid.time_s[0] < full.time_s[0] / 2


@pytest.mark.parametrize(("vpp", "share"), [(1, 3 / 16), (2, 3 / 32)])
def test_the_bubble_is_that_of_1f1b(vpp, share):
    critic = replace(TRAIN, global_batch=16, scalar_head=True)
    parts = {name: part[0] for name, part in cost(critic, pp=4, vpp=vpp).time_parts.items()}
    busy = sum(parts[name] for name in ("matmul", "attention", "elementwise", "launch"))
    assert parts["bubble"] / busy == pytest.approx(share, rel=0.05)


def test_the_first_stage_holds_a_micro_batch_for_every_stage():
    critic = replace(TRAIN, scalar_head=True)
    one, piped = (cost(critic, pp=pp).memory_parts["activations"][0] for pp in (1, 4))
    assert piped == pytest.approx(one, rel=0.01)


def test_experts_spread_over_ep_and_cost_more_across_nodes():
    call = replace(TRAIN, model=resolve_model("qwen3-30b-a3b"))
    whole, inside, across = (cost(call, dp=32, ep=ep) for ep in (1, 8, 32))
    assert inside.memory_parts["weights"][0] < whole.memory_parts["weights"][0] / 5
    assert across.time_parts["expert_parallel"][0] > 2 * inside.time_parts["expert_parallel"][0]
    split = cost(call, switches={"etp": 2}, dp=16, tp=2, ep=8)
    assert split.static_bytes[0] < 0.6 * cost(call, dp=16, tp=2, ep=8).static_bytes[0]


def test_switches_act_where_they_should():
    def with_(**switches):
        return cost(switches=switches, tp=8)

    usual = with_()
    overlapped = with_(tp_overlap=1).time_parts["tensor_parallel"][0]
    assert overlapped < 0.7 * usual.time_parts["tensor_parallel"][0]
    for off in (with_(sequence_parallel=0), with_(flash_attention=0)):
        assert off.memory_parts["activations"][0] > 2 * usual.memory_parts["activations"][0]


def test_lora_and_offload_shed_the_optimizer():
    usual, lora = cost(), cost(replace(TRAIN, lora_rank=16))
    assert lora.static_bytes[0] < 2.2 * TRAIN.model.parameters
    assert lora.time_s[0] < usual.time_s[0]
    offloaded = cost(replace(TRAIN, offload=True))
    assert offloaded.memory_parts["optimizer"][0] == 0
    assert offloaded.time_s[0] > usual.time_s[0] + 1


def test_a_vision_tower_costs_time_and_memory():
    model = resolve_model({"base": "kimi-k2.5", "layers": 5, "experts": 64})
    seeing, blind = (cost(replace(TRAIN, model=m)) for m in (model, replace(model, vision=None)))
    assert seeing.time_s[0] > blind.time_s[0] and seeing.time_parts["vision"][0] > 0
    assert seeing.static_bytes[0] - blind.static_bytes[0] == pytest.approx(
        18 * model.vision.parameters
    )


def test_decoding_is_bound_by_memory_and_runs_in_waves():
    whole, halves = cost(GENERATE, micro_batch=64), cost(GENERATE, micro_batch=32)
    assert whole.memory_parts["kv_cache"][0] == 16 * GIB
    assert whole.time_s[0] > 1024 * 15e9 / (1e9 * DEVICES["h100"].memory_gb_per_s)
    reading = [each.time_parts["decode_weights"][0] for each in (whole, halves)]
    assert reading[1] == pytest.approx(2 * reading[0], rel=0.15)


def test_the_long_tail_costs_more_than_the_mean_and_less_than_the_most():
    calls = (
        replace(GENERATE, seq_len=1280, response_len=256),
        replace(GENERATE, mean_response_len=256),
        GENERATE,
    )
    mean, tail, most = (cost(call, micro_batch=64).time_s[0] for call in calls)
    assert 1.5 * mean < tail < most


def test_a_frozen_model_stays_unless_it_is_offloaded_or_borrowed():
    call = replace(TRAIN, kind="inference")
    stays, offloaded = cost(call), cost(replace(call, offload=True))
    assert stays.static_bytes[0] == pytest.approx(2 * call.model.parameters, rel=1e-4)
    assert offloaded.static_bytes[0] == cost(replace(call, weights_from="t")).static_bytes[0] == 0
    assert offloaded.time_s[0] - stays.time_s[0] == pytest.approx(stays.static_bytes[0] / 50e9)


def test_weights_move_faster_inside_a_node_and_inside_a_rack():
    nodes, rack = (move_rates(Cluster(DEVICES[name], 64, 4)) for name in ("h100", "gb200"))
    assert nodes.across_nodes_bytes_per_s < 50e9 < nodes.within_node_bytes_per_s < 450e9
    assert rack.across_nodes_bytes_per_s == rack.within_node_bytes_per_s


@pytest.mark.parametrize(
    ("name", "kind", "key"),
    [
        ("Megatron-LM", "train", "megatron"),
        ("Megatron-DeepSpeed", "train", "megatron-deepspeed"),
        ("fsdp+sglang", "inference", "fsdp"),
        ("fsdp+sglang", "generate", "sglang"),
        ("our own trainer", "train", ""),
    ],
)
def test_free_text_names_a_framework(name, kind, key):
    assert framework_key(name, kind) == key

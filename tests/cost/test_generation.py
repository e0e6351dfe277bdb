"""Generation: the cache, continuous batching against a simulation, and the engines' options."""

from dataclasses import replace

import numpy as np
import pytest
from cost.rollout_simulation import ROLLOUTS, formula_error, schedule

from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.cost.margin import memory_limit
from meshwright.experiments.calibration.run_table import estimate_runs, read_run_table
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import DEVICES
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CALL = Call("g", "generate", resolve_model("qwen3-8b"), 512, 9216, 8192, mean_response_len=2000)


def cost(framework="vllm", call=CALL, device="h100", **keys):
    layout = Layout(**{"micro_batch": 512, "memory_percent": 80} | keys)
    cluster = Cluster(DEVICES[device], layout.gpus, 8)
    return estimate(call, cluster, Layouts.of([layout]), framework=framework)


def seconds(**options):
    return cost(call=replace(CALL, **options)).time_s[0]


def test_the_simulation_generates_every_token_within_its_cache():
    lengths = np.random.default_rng(0).integers(1, 400, 64)
    trace = schedule(lengths, prompt=100, samples=1, room_tokens=4000, limit=32)
    steps, running, ages = np.array(trace.stretches).T
    assert steps @ running == lengths.sum()
    assert (running * (100 + ages)).max() <= 4000 and running.max() <= 32
    assert trace.prefilled > 64 * 100


@pytest.mark.parametrize("name", ROLLOUTS)
@pytest.mark.parametrize(("median", "sigma", "cap"), [(500, 0.8, 2048), (1500, 0.6, 3072)])
def test_the_formula_is_within_5_percent_of_the_simulation(name, median, sigma, cap):
    lengths = np.ceil(np.random.default_rng(1).lognormal(np.log(median), sigma, 4000)).clip(1, cap)
    assert abs(formula_error(ROLLOUTS[name], lengths, cap, draws=6)) < 0.05


def test_more_memory_and_a_higher_limit_are_never_slower():
    by_share = [cost(memory_percent=percent).time_s[0] for percent in range(30, 91, 4)]
    by_limit = [cost(micro_batch=2**power).time_s[0] for power in range(8)]
    assert by_share == sorted(by_share, reverse=True) and by_share[0] > 2 * by_share[-1]
    assert by_limit == sorted(by_limit, reverse=True)


@pytest.mark.parametrize("device", ["l40s", "h100", "mi300x"])
def test_a_saturated_cache_under_the_usual_share_fits(device):
    found = cost(device=device, memory_percent=90)
    limit = memory_limit(Cluster(DEVICES[device], 1, 8))
    assert found.reserved_bytes[0] > 0.85 * DEVICES[device].memory_bytes
    assert limit.verdict(found.reserved_bytes[0]) == "fits"


def test_a_share_without_room_for_one_longest_sequence_does_not_fit():
    call = replace(CALL, seq_len=131072, response_len=130048)
    assert cost(call=call, memory_percent=50).fits[0]
    assert not cost(call=call, memory_percent=40).fits[0]


def test_sglang_leaves_its_activations_out_of_the_share():
    assert cost("sglang").memory_parts["kv_cache"] > cost("vllm").memory_parts["kv_cache"]


def test_weights_and_cache_are_narrowed_apart():
    plain, weights = cost(), cost(call=replace(CALL, rollout_dtype="fp8"))
    cache = cost(call=replace(CALL, kv_cache_dtype="fp8"))
    assert 0.5 < weights.memory_parts["weights"] / plain.memory_parts["weights"] < 0.6
    assert cache.memory_parts["weights"] == plain.memory_parts["weights"]
    assert cache.time_parts["decode_cache"] < 0.6 * plain.time_parts["decode_cache"]


def test_samples_share_their_prompts_prefill_unless_prefix_caching_is_off():
    call = replace(CALL, global_batch=32, samples_per_prompt=8)
    shared, apart = (cost(call=replace(call, prefix_caching=on)) for on in (True, False))
    assert apart.time_parts["prefill"] / shared.time_parts["prefill"] == pytest.approx(8, rel=0.1)


def test_eager_decoding_costs_a_small_batch_most():
    small, large = (
        seconds(global_batch=n, cuda_graphs=False) / seconds(global_batch=n) for n in (4, 4096)
    )
    assert small > 1.5 and small > large > 1


def test_a_steady_state_has_no_tail():
    assert seconds(global_batch=64, in_flight=64) < 0.6 * seconds(global_batch=64)
    assert seconds(global_batch=128, in_flight=64) == pytest.approx(
        2 * seconds(global_batch=64, in_flight=64)
    )


def test_a_latent_cache_gains_from_data_parallel_attention():
    call = replace(CALL, model=resolve_model("deepseek-v3"), global_batch=4096, dtype="fp8")
    split, spread = cost(call=call, tp=32), cost(call=call, dp=32, ep=32)
    assert spread.time_s < split.time_s / 2
    assert spread.time_parts["expert_parallel"] > 0 and "expert_parallel" not in split.time_parts


def test_a_table_knows_the_three_protocols(tmp_path):
    rows = [f"llama-3-8b,generate,vllm,2048,1024,400,64,{p}" for p in ("batch", "offline")]
    rows.append(rows[0].replace("batch", "closed_loop"))
    header = "model,kind,framework,seq_len,response_len,mean_response_len,global_batch,protocol"
    (path := tmp_path / "runs.csv").write_text("\n".join((header, *rows)))
    batch, offline, loop = (r["step_s"] for r in estimate_runs(read_run_table(path).observations))
    assert loop < batch == offline


def test_a_server_is_old_by_its_release_and_not_by_its_precision(tmp_path):
    cells = ("bf16,", "fp16,", "fp16,0.11.2", "fp16,nightly", "fp16,v0.5.4", "bf16,0.4.0.post1")
    rows = [f"llama-3-8b,generate,vllm,mi300x,2048,1024,64,{each}" for each in cells]
    header = "model,kind,framework,device,seq_len,response_len,global_batch,dtype,engine_release"
    (path := tmp_path / "runs.csv").write_text("\n".join((header, *rows)))
    found = [row["step_s"] for row in estimate_runs(read_run_table(path).observations)]
    assert len(set(found[:4])) == 1 and found[4] == found[5] > 1.5 * found[0]

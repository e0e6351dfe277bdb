import json
import random
from dataclasses import replace

import pytest
from click.testing import CliRunner

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.cli import main
from meshwright.engines import find_engine
from meshwright.plan.infeasible import NothingFits
from meshwright.plan.planner import plan_job
from meshwright.runs.planning import Request
from meshwright.runs.rl_estimating import completed_layouts, placed_step
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.plan_file import load_plan, save_plan

ENGINES = ("verl", "slime", "areal", "nemo-rl")
PLACED_BY_SOLVER = {
    "": {"flow": "ppo"},
    "rl": {},
    "trl": {"sharding": "fsdp"},
    "realhf": {"flow": "ppo", "without": ()},
}
FLAGS = ("--model", "qwen3-8b", "--flow", "grpo", "--gpus", "16", "--batch", "128")
FLAGS += ("--response-len", "8192", "--mean-response-len", "2000")


def job(model="qwen3-8b", gpus=16, device="h100", flow="grpo", **options):
    batch = Batch(128, prompt_len=512, response_len=8192, mean_response_len=2000)
    options = {"batch": batch, "without": ("reward",)} | options
    return Job(resolve_model(model), Cluster(find_device(device), gpus, 8), flow, **options)


def planned(asked, engine="verl"):
    return Request(asked, engine, use_cache=False).plan()


def estimate_rl_job(pinned, space):
    flow = build_flow(pinned)
    layouts = completed_layouts(pinned, flow, space, Pin(), None)
    return placed_step(pinned, flow, layouts, space, None)


def invoke(*args):
    return CliRunner().invoke(main, list(args))


def random_job(engine, rng):
    cap = rng.choice((1024, 4096, 16384))
    batch = Batch(
        rng.choice((32, 96, 512)),
        prompt_len=rng.choice((256, 2048)),
        response_len=cap,
        mean_response_len=rng.choice((0, cap // 8, cap // 3)),
        samples_per_prompt=rng.choice((4, 8, 16)),
        minibatches=rng.choice((1, 4)),
    )
    if engine in PLACED_BY_SOLVER:
        model, gpus = rng.choice(("qwen3-1.7b", "llama-3-8b")), rng.choice((8, 16))
        return job(model, gpus, batch=batch, **PLACED_BY_SOLVER[engine])
    return job(
        rng.choice(("qwen3-1.7b", "llama-3-8b", "qwen3-32b", "qwen3-30b-a3b")),
        rng.choice((8, 16, 32, 64)),
        flow=rng.choice(("grpo", "grpo", "ppo")),
        batch=batch,
        regime=rng.choice(find_engine(engine).regimes),
    )


def random_pins(asked, rng):
    choices = {
        "actor_train": {
            **dict.fromkeys(("tp", "pp", "cp", "ep", "vpp"), (1, 2, 4, 8)),
            "zero": (0, 1, 3),
            "fsdp_group": (2, 8, 16),
            "micro_batch": (1, 2, 3, 8, 32),
            "recompute": ("none", "selective", "full"),
            "gpus": range(4, asked.cluster.gpus + 1, 4),
        },
        "actor_generate": {
            **dict.fromkeys(("tp", "ep", "pp"), (1, 2, 4, 8, 16)),
            "micro_batch": (24, 48, 200, 1000),
            "memory_percent": (40, 63, 80),
            "gpus": range(4, asked.cluster.gpus + 1, 4),
        },
    }
    name = rng.choice(list(choices))
    keys = rng.sample(list(choices[name]), rng.choice((1, 2)))
    return {name: Pin(**{key: rng.choice(choices[name][key]) for key in keys})}


def assert_no_pin_wins(engine, seed, tries):
    """Return how many of the pinned jobs had a plan to compare."""
    rng = random.Random(f"{engine} {seed}")
    asked, compared = random_job(engine, rng), 0
    try:
        free = planned(asked, engine)
    except MeshwrightError:
        free = None
    for _ in range(tries):
        pins = random_pins(asked, rng)
        try:
            pinned = planned(replace(asked, pins=pins), engine)
        except MeshwrightError:
            continue
        if pinned.verdict == "fits":
            compared += 1
            assert free and free.iteration_s <= 1.01 * pinned.iteration_s, (seed, pins)
    return compared


@pytest.mark.parametrize("engine", [*ENGINES, *PLACED_BY_SOLVER])
def test_no_pin_beats_the_free_plan(engine):
    seeds = range(2 if engine in PLACED_BY_SOLVER else 4)
    assert sum(assert_no_pin_wins(engine, seed, tries=5) for seed in seeds) >= len(seeds)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_plan_in_each_regime_is_its_own_estimate_and_can_be_exported(engine):
    for regime in find_engine(engine).regimes:
        plan = planned(job(regime=regime), engine)
        rollout, trainer = plan.calls["actor_generate"], plan.calls["actor_train"]
        assert plan.flow.regime == regime and plan.verdict == "fits"
        assert (rollout.span == trainer.span) == (regime == "colocated")
        if regime in ("colocated", "split"):
            assert sum(plan.phases.values()) == pytest.approx(plan.iteration_s)
        else:
            assert max(plan.phases.values()) < plan.iteration_s < sum(plan.phases.values())
        own = find_engine(engine)
        export = own.export(plan)
        read = own.read((*own.program(plan.flow), *export.args), export.files, job())
        again = estimate_rl_job(read, own.space(plan.flow, plan.cluster))
        assert again.iteration_s == pytest.approx(plan.iteration_s, rel=1e-3), regime


@pytest.mark.parametrize(
    ("pin", "setting"),
    [
        (Pin(pp=2, vpp=3), "megatron.virtual_pipeline_model_parallel_size=3"),
        (Pin(zero=3, fsdp_group=8), "fsdp_config.fsdp_size=8"),
    ],
)
def test_verl_is_given_an_interleaved_pipeline_or_hybrid_sharding(pin, setting):
    plan = planned(job(pins={"actor_train": pin}))
    assert f"actor_rollout_ref.actor.{setting}" in find_engine("verl").export(plan).args


def test_a_trainer_that_the_rollout_hides_is_still_a_fast_one():
    asked = job(regime="one-step-off", rollout_gpus=8, lora_rank=16)
    usual = replace(asked, pins={"actor_train": Pin(tp=1, pp=1, cp=1)})
    assert planned(asked).phases["train_s"] < 1.1 * planned(usual).phases["train_s"]


def test_an_engine_whose_usual_flow_is_asynchronous_takes_a_synchronous_regime():
    flags = ("plan", "--model", "qwen3-8b", "--gpus", "16", "--engine", "areal", "--regime")
    assert "Split and synchronous" in invoke(*flags, "split").stdout
    assert "areal has no colocated regime" in invoke(*flags, "colocated").output


def test_candidates_are_priced_at_the_token_budget_of_the_plan():
    result = invoke("plan", *FLAGS, "--engine", "verl", "--candidates", "--json")
    document = json.loads(result.stdout)
    assert {row["micro_batch"] for row in document["candidates"]["actor_train"]} == {1}


def dapo_step_s(gpus, cap, mean, samples, rollout_tp, **options):
    """Return the step of a DAPO job of verl's docs, in the layouts of its scripts."""
    lengths = {"prompt_len": 2048, "mean_prompt_len": 160, "mean_response_len": mean}
    batch = Batch(512, response_len=cap, samples_per_prompt=samples, minibatches=16, **lengths)
    pins = {
        "actor_train": Pin(zero=3, cp=4, recompute="full"),
        "actor_generate": Pin(tp=rollout_tp),
    }
    options |= {"without": ("reward", "reference"), "token_budget": (cap + 2048) // 2}
    options["offload_trainer"] = "regime" not in options
    return planned(job("qwen2.5-7b", gpus, "h20", batch=batch, pins=pins, **options)).iteration_s


@pytest.mark.parametrize("mean", [700, 1500, 2300])
def test_one_step_off_is_ranked_as_verl_measured_it(mean):
    # Its one_step_off.md: 749 s colocated, and 520 s with 12 GPUs training and 4 generating.
    # Its scoring and update times are those of a mean near 1,200, so these are half to twice that.
    apart_s = dapo_step_s(16, 20480, mean, 12, 2, regime="one-step-off", rollout_gpus=4)
    assert apart_s < dapo_step_s(16, 20480, mean, 12, 2)


@pytest.mark.parametrize("mean", [700, 1500, 3000])
@pytest.mark.parametrize("gpus", [32, 128])
def test_partial_rollout_is_ranked_as_verl_measured_it(gpus, mean):
    # Its fully_async.md: 790 s colocated and 295 s with partial rollout on 32 GPUs. On 128 GPUs
    # 356 s colocated, 231 s streaming without staleness, and 151 s with partial rollout.
    apart = {"regime": "async", "rollout_gpus": gpus // 2}
    regimes = [{}, apart | {"staleness": 0}, apart | {"staleness": 0.5, "partial_rollout": True}]
    steps = [dapo_step_s(gpus, 28672, mean, 16, 4, **each) for each in regimes]
    assert steps[2] < min(steps[:2]) and (gpus == 32 or steps[1] < steps[0])


def test_a_plan_shows_its_phases_and_the_other_regimes(tmp_path):
    page = tmp_path / "plan.html"
    text = invoke("plan", *FLAGS, "--engine", "verl", "--html", str(page)).stdout
    for part in ("Colocated and synchronous", "weight sync", "Likely range", "--regime async"):
        assert part in text
    assert "all GPUs" not in text and "changes the algorithm" in page.read_text()
    plan = json.loads(invoke("plan", *FLAGS, "--engine", "verl", "--json").stdout)
    others = {each["regime"]: each for each in plan["other_regimes"]}
    assert plan["regime"] not in others
    assert all(each["changes_algorithm"] == (each["staleness"] > 0) for each in others.values())
    asked = json.loads(
        invoke("plan", *FLAGS, "--engine", "verl", "--regime", "async", "--json").stdout
    )
    assert asked["iteration_s"] == others["async"]["iteration_s"]
    assert asked["trainer_gpus"] + asked["rollout_gpus"] == 16


def test_a_stored_plan_keeps_its_regime_and_phases(tmp_path):
    plan = planned(job(staleness=2))
    save_plan(plan, tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json") == plan
    assert (
        "Fully asynchronous (staleness 2)"
        in invoke("plan", "--load", f"{tmp_path}/plan.json").stdout
    )


def test_an_estimate_of_given_layouts_has_the_whole_step():
    pins = ("--pin", "actor_train:zero=3,micro_batch=2", "--pin", "actor_generate:tp=2")
    flags = (*FLAGS, "--engine", "verl", "--regime", "one-step-off", "--rollout-gpus", "8", *pins)
    found = json.loads(invoke("estimate", *flags, "--json").stdout)
    assert (found["regime"], found["trainer_gpus"]) == ("one-step-off", 8)
    assert found["step_s"] == json.loads(invoke("plan", *flags, "--json").stdout)["iteration_s"]
    assert "limits the step" in invoke("estimate", *flags).stdout


def test_the_trainer_sleeps_only_where_the_host_can_hold_it():
    asked = job("qwen3-32b", 8)
    plan = planned(asked)
    assert plan.flow.call("actor_train").offload_trainer and plan.host_bytes > 2**38
    assert plan.calls["actor_train"].static_bytes < 2**33
    small = replace(asked, cluster=replace(asked.cluster, host_memory_bytes=2**35))
    with pytest.raises(NothingFits, match="host memory"):
        planned(small)


def test_a_job_too_large_is_told_how_many_gpus_would_do():
    with pytest.raises(NothingFits, match="actor_train needs at least") as refusal:
        planned(job("llama-3-70b", 8))
    gpus = refusal.value.fewest_gpus()
    assert planned(job("llama-3-70b", gpus)).verdict == "fits"


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ("areal", {"regime": "colocated"}, "areal has no colocated regime"),
        ("rl", {"regime": "async"}, "rl has no async regime"),
        ("rl", {"oversample": 2}, "rl cannot be planned with oversample"),
        ("", {"regime": "split", "staleness": 2}, "in the split regime it is 0"),
        ("", {"regime": "colocated", "rollout_gpus": 8}, "runs on the trainer's GPUs"),
        ("", {"regime": "colocated", "flow": "async-grpo"}, "flow is asynchronous"),
        ("", {"rollout_gpus": 16}, "leaves none of 16"),
        ("", {"tool_s": 1.0}, "calls no tool"),
        ("", {"regime": "async", "flow": "dpo"}, "does not both generate and train"),
    ],
)
def test_a_regime_that_cannot_be_is_named(engine, options, message):
    with pytest.raises(InputError, match=message):
        planned(job(**options), engine)


def test_the_built_in_engine_keeps_its_own_costs_in_a_regime():
    plan = planned(job("qwen3-0.6b", 4, batch=Batch(8), regime="split", without=()), "rl")
    assert not set(plan.calls["actor_generate"].span) & set(plan.calls["actor_train"].span)
    assert not plan.phases


def test_without_an_engine_a_slow_weight_sync_gets_servers_of_their_own():
    asked = job("deepseek-v3", 512, batch=Batch())
    free, colocated, split = (
        plan_job(replace(asked, regime=regime)) for regime in (None, "colocated", "split")
    )
    assert free.iteration_s == split.iteration_s < colocated.iteration_s

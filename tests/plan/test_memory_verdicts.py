import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.cli import main
from meshwright.plan.job_table import table_for_job
from meshwright.plan.planner import plan_job
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.job import Job
from meshwright.spec.profile import Profile
from meshwright.spec.space import Space

SMALL = ("--model", "llama-3-8b", "--gpus", "8")
BRIMFUL = ("--model", "llama-3-70b", "--gpus", "16", "--flow", "dpo")


def invoke(*args):
    return CliRunner().invoke(main, list(map(str, args)))


def document(*args):
    done = invoke(*args, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def job(model="llama-3-8b", flow="train", gpus=8):
    return Job(resolve_model(model), Cluster(find_device("h100"), gpus, 8), flow)


@settings(max_examples=12, derandomize=True)
@given(
    st.sampled_from(["llama-3-8b", "qwen3-30b-a3b"]),
    st.sampled_from(["train", "dpo", "grpo", "ppo"]),
    st.sampled_from([24, 32, 64]),
)
def test_a_plan_keeps_the_margin_and_gives_up_at_most_a_hundredth(model, flow, gpus):
    plan = plan_job(job(model, flow, gpus))
    assert plan.fullest_bytes <= 0.92 * plan.memory_bytes and plan.verdict == "fits"
    assert plan.optimal and plan.lower_bound_us == plan.makespan_us - plan.traded_us
    assert plan.makespan_us <= 1.01 * plan.lower_bound_us


@pytest.mark.parametrize("model", ["llama-3-8b", "qwen3-0.6b", "qwen3-32b"])
def test_of_layouts_about_as_fast_the_smallest_is_taken(model):
    asked = replace(job(model, gpus=16), headroom=0.0)
    rows = table_for_job(asked, Space()).fitting.calls[0].rows
    close = rows.time_us <= 1.01 * rows.time_us.min()
    assert plan_job(asked).fullest_bytes == rows.peak_bytes[close].min()


def test_a_flow_trades_time_for_memory_and_says_so():
    flags = ("plan", "--model", "qwen3-8b", "--flow", "grpo", "--regime", "colocated")
    plan = document(*flags)
    assert plan["traded_us"] > 0 and 0 < plan["gap"] <= 0.01
    assert "longer than the fastest plan" in invoke(*flags).stdout


def test_with_only_tight_plans_one_is_given_and_called_tight(tmp_path):
    assert document("plan", *BRIMFUL)["verdict"] == "tight"
    page = tmp_path / "plan.html"
    assert "it is tight" in invoke("plan", *BRIMFUL, "--html", page).stdout
    assert "it is tight" in page.read_text()
    assert all(document("plan", *BRIMFUL, "--candidates")["candidates"].values())


def test_an_estimate_judges_the_calls_of_a_flow_together():
    found = document("estimate", *BRIMFUL)
    assert found["verdict"] == "tight"
    assert "so the flow is tight" in invoke("estimate", *BRIMFUL).stdout
    written = document("estimate", *SMALL, "--flow", "ppo", "--tp", 4, "--zero", 0)
    assert {call["verdict"] for call in written["calls"].values()} == {"fits"}
    assert written["verdict"] != "fits"


def test_headroom_takes_the_place_of_the_margin():
    flags = ("plan", "--model", "llama-3-70b", "--gpus", 16)
    usual, brimful = document(*flags), document(*flags, "--headroom", 0)
    assert brimful["iteration_s"] < usual["iteration_s"] and brimful["verdict"] == "fits"
    assert "--headroom 0 allows it" in invoke(*flags).stdout


def test_a_profile_sets_the_width_of_the_band():
    plan = plan_job(job(), profile=Profile({"device:h100": {}}, {"memory": 0.3}))
    assert 0.5 < plan.fullest_bytes / plan.memory_bytes <= 0.7


def test_estimates_pins_and_preflight_agree_on_every_verdict(tmp_path):
    recipe = tmp_path / "job.yaml"
    layout = {"tp": 1, "pp": 1, "cp": 1, "zero": 3, "micro_batch": 1, "recompute": "none"}
    role = {"gpus": "all", "run": ["true"], "layout": layout}
    cluster = {"backend": "slurm", "device": "h100", "gpus_per_node": 8, "walltime": "1h"}
    recipe.write_text(json.dumps({"model": "llama-3-8b", "cluster": cluster, "roles": {"t": role}}))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in layout.items()]
    seen = []
    for length in range(5120, 12289, 512):
        found = document("estimate", *SMALL, *flags, "--seq-len", length)
        seen.append((found["verdict"], found["fits"]))
        assert found["parameters"] == 8_030_261_248
        planned = invoke("plan", recipe, f"batch.seq_len={length}", "--json")
        checked = invoke("run", recipe, f"batch.seq_len={length}", "--dry-run")
        if found["verdict"] == "does_not_fit":
            assert planned.exit_code and checked.exit_code
        else:
            assert json.loads(planned.stdout)["verdict"] == found["verdict"]
            assert checked.exit_code == 0, checked.output
            assert ("memory is tight" in checked.output) == (found["verdict"] == "tight")
    expected = [("fits", True), ("tight", True), ("tight", False), ("does_not_fit", False)]
    assert list(dict.fromkeys(seen)) == expected


def test_a_plan_stored_without_a_verdict_gets_one(tmp_path):
    plan = document("plan", "--model", "llama-3-70b", "--gpus", 16, "--headroom", 0)
    for key in ("verdict", "memory_margin_bytes", "memory_error_bytes", "traded_us"):
        del plan[key]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    opened = document("plan", "--load", tmp_path / "plan.json")
    assert opened["verdict"] == "tight" and opened.items() >= plan.items()


def test_the_predicted_largest_fits_and_the_tight_ones_follow(tmp_path):
    (tmp_path / "fit.yaml").write_text(
        "model: llama-3-8b\n"
        "cluster: {backend: slurm, device: h100, gpus_per_node: 8, walltime: 1h}\n"
        "roles: {t: {gpus: all, run: ['true'], layout: {tp: 1, pp: 1, cp: 1, recompute: none}}}\n"
        f"fit: {{largest: batch.seq_len, among: {list(range(4096, 12288, 512))}}}\n"
    )
    (found,) = document("fit", tmp_path / "fit.yaml", "--predict")["results"]
    for key, verdict in (("largest", "fits"), ("tight", "tight")):
        plan = document("plan", tmp_path / "fit.yaml", f"batch.seq_len={found[key]}")
        assert plan["verdict"] == verdict

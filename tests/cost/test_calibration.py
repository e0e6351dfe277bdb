import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from meshwright.base.errors import InputError
from meshwright.base.rundir import find_run
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.experiments.calibrating import calibrate_from, measurements_of
from meshwright.experiments.calibration.constant_fitting import fit_defaults
from meshwright.experiments.calibration.observations import Observation, RunColumns
from meshwright.experiments.calibration.profile_fitting import calibrate
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import DEVICES
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout
from meshwright.spec.profile import Profile, load_profile, save_profile

SLOWER = {"gemm": 0.8, "network": 0.4, "launch_s": 1.5, "activations": 1.15}
TABLE = "model,gpus,global_batch,micro_batch,zero,recompute,step_s\n" + "".join(
    f"llama-3-8b,8,{batch},1,3,none,{batch / 10}\n" for batch in (32, 64, 128)
)
TINY = "model: {layers: 2, hidden: 64, heads: 2, vocab: 256}\n"


def runs(profile=None, base=None, device="h100"):
    """Return runs as a cluster with other constants would have measured them, with 1% of noise."""
    rows = [
        Observation(
            f"{name} {dp} {tp} {size}",
            Call("train", "train", resolve_model(name), 4 * dp, 2048),
            Cluster(DEVICES[device], dp * tp, 8),
            Layout(dp=dp, tp=tp, zero=3, micro_batch=size),
            ran=True,
        )
        for name, dp, tp, size in product(
            ("llama-3.2-1b", "llama-3-8b"), (8, 32), (1, 2, 4), (1, 2)
        )
    ]
    truth = RunColumns(rows, profile, base).predict()
    times = truth.time_s * np.random.default_rng(0).normal(1, 0.01, len(rows))
    return [
        replace(row, time_s=time_s, allocated_bytes=size)
        for row, time_s, size in zip(rows, times, truth.allocated_bytes, strict=True)
    ]


def error(rows, profile=None, base=None):
    found = RunColumns(rows, profile, base).predict()
    return np.median(abs(found.time_s / [row.time_s for row in rows] - 1))


@pytest.fixture(scope="module")
def measured():
    return runs(Profile({"device:h100": SLOWER}))


def test_a_few_runs_predict_the_others(measured):
    found, others = calibrate(measured[::3]), measured[1::3] + measured[2::3]
    assert error(others) > 0.25 and error(others, found.profile) < 0.04
    assert found.errors_before["train"] > 0.25 and found.profile.errors["train"] < 0.08
    assert found.profile.errors["memory"] < found.errors_before["memory"] / 2


def test_one_wild_run_does_not_spoil_a_profile(measured):
    wild = [replace(measured[0], time_s=10 * measured[0].time_s), *measured[3::3]]
    assert error(measured[1::3], calibrate(wild).profile) < 0.06


def test_runs_that_agree_with_the_defaults_leave_them_alone():
    profile = calibrate(runs()[::4]).profile
    assert error(runs(), profile) < 0.02 and error(runs(device="b200"), profile) < 0.03


def test_repeats_of_one_run_give_no_cross_validated_error(measured):
    assert calibrate([measured[0]] * 3).profile.errors == {}


def test_a_run_that_died_no_longer_fits():
    call = Call("train", "train", resolve_model("llama-3-8b"), 64, 4096)
    cluster, layout = Cluster(DEVICES["h100"], 8, 8), Layout(dp=8, zero=3, micro_batch=2)
    profile = calibrate([Observation("dead", call, cluster, layout, ran=False)]).profile
    before, after = (
        estimate(call, cluster, Layouts.of([layout]), profile=p) for p in (None, profile)
    )
    assert before.fits[0] and not after.fits[0]


def test_a_profile_of_a_cpu_leaves_accelerators_alone(measured):
    profile = calibrate(
        [replace(row, time_s=3 * row.time_s) for row in runs(device="cpu")[:3]]
    ).profile
    assert profile.covers("cpu") and not profile.covers("h100")
    assert error(measured, profile) == error(measured)


def test_the_fit_of_the_defaults_recovers_constants():
    rows = runs(base={"all": {"gemm": 0.85, "network": 0.6}})
    factors = fit_defaults([replace(row, source=row.id) for row in rows[::2]])
    assert error(rows[1::2], base=factors) < 0.05 < error(rows[1::2], base={})
    assert factors["all"]["network"] < 0.8


def test_a_stored_profile_reads_back(tmp_path):
    profile = Profile({"device:h100": SLOWER}, {"train": 0.03}, 4)
    save_profile(profile, tmp_path / "p.json")
    assert load_profile(tmp_path / "p.json") == profile


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"x": {"gem": 1}}, "Did you mean 'gemm'"),
        ({"x": {"gemm": 0}}, "gemm is 0"),
        ([], "where an object should stand"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, factors, message):
    (tmp_path / "p.json").write_text(json.dumps({"format": "profile/1", "factors": factors}))
    with pytest.raises(InputError, match=message):
        load_profile(tmp_path / "p.json")


def test_the_commands_pass_a_profile_from_a_table_to_an_estimate_and_a_plan(mw, tmp_path):
    (tmp_path / "runs.csv").write_text(TABLE)
    assert "cross-validated" in mw("calibrate", "runs.csv", "--out", "p.json").stdout
    job = ("--model", "llama-3-8b", "--batch", 96, "--profile", "p.json")
    found = json.loads(mw("estimate", *job, "--zero", 3, "--micro-batch", 1, "--json").stdout)
    assert found["calibrated"] and found["time_s"] == pytest.approx(9.6, rel=0.05)
    assert "estimates are calibrated" in mw("plan", *job).stdout


def test_a_profile_never_replaces_another_kind_of_file(mw, tmp_path):
    (tmp_path / "runs.csv").write_text(TABLE)
    done = mw("calibrate", "runs.csv", "--out", "runs.csv")
    assert done.returncode == 2 and (tmp_path / "runs.csv").read_text() == TABLE


def test_a_table_without_measurements_is_refused(tmp_path):
    (tmp_path / "runs.csv").write_text("model,gpus\nllama-3-8b,8\n")
    with pytest.raises(InputError, match="no run has a measurement"):
        calibrate_from([tmp_path / "runs.csv"])


@pytest.mark.slow
def test_a_real_run_of_each_engine_teaches_each_of_its_calls(mw, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    recipes = {
        "train": "batch: {global_batch: 4, seq_len: 32}\n"
        "roles: {main: {engine: train, gpus: 1, settings: {steps: 6}}}\n",
        "rl": "flow: ppo\nbatch: {global_batch: 2, prompt_len: 8, response_len: 8}\n"
        "roles: {main: {engine: rl, gpus: 1, settings: {steps: 6, prompts: prompts.jsonl}}}\n",
    }
    folders = []
    for name, text in recipes.items():
        (tmp_path / f"{name}.yaml").write_text(TINY + "cluster: {device: cpu}\n" + text)
        folders.append(json.loads(mw("run", f"{name}.yaml", "--json").stdout)["run_dir"])
    rows = [row for folder in folders for row in measurements_of(find_run(folder)).observations]
    assert {row.call.name for row in rows} >= {"train", "actor_generate", "critic_train"}
    found = calibrate_from(folders)
    assert set(found.errors_before) >= {"train", "generate", "inference"}
    assert error(rows, found.profile) < error(rows)


@pytest.mark.slow
def test_the_probe_sets_this_machines_rates(mw, tmp_path):
    done = mw("calibrate", "--probe", "--device", "cpu", "--out", "p.json", "--json")
    rates, profile = json.loads(done.stdout)["probe"], load_profile(tmp_path / "p.json")
    assert rates["flops_per_s"] > 1e8 and rates["link_bytes_per_s"] > 0
    assert profile.factors["device:cpu"].keys() >= {"gemm", "memory", "link", "launch_s"}


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("step_s", 1700, "step_s in seconds"), ("reserved_gib", 61440, "h100 has 79.6 GiB")],
)
def test_milliseconds_and_mebibytes_do_not_become_a_profile(tmp_path, column, value, message):
    path = tmp_path / "runs.csv"
    path.write_text(f"model,gpus,global_batch,{column}\nllama-3-8b,8,32,{value}\n")
    with pytest.raises(InputError, match=message):
        calibrate_from([path])


def test_a_profile_loads_however_large_its_error(tmp_path):
    save_profile(Profile(errors={"train": 1e6}), tmp_path / "p.json")
    assert load_profile(tmp_path / "p.json").errors == {"train": 1e6}

"""What each release stored opens whole today. record.py made the archives, with that release."""

import json
import tarfile
from pathlib import Path

import pytest
from released.record import (
    PLANS,
    RESUMED_RUNS,
    document,
    empty_project,
    mw,
    resumed_steps,
    run_named,
)

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.gz"))
MEASURED = ("state", "steps", "mean_step_s", "tokens_per_s", "peak_bytes", "last_loss", "failure")


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.removesuffix(".tar.gz"))
def project(request):
    with empty_project() as folder, tarfile.open(request.param) as packed:
        packed.extractall(folder, filter="data")
        yield folder


@pytest.fixture
def expected(project):
    return json.loads((project / "expected.json").read_text())


def test_runs_have_the_same_reports(expected):
    for name, then in expected["reports"].items():
        now = document(f"report {run_named(name)}")
        assert {key: now[key] for key in MEASURED} == {key: then[key] for key in MEASURED}
    failure = document(f"report {run_named('failed')}")["failure"]
    assert failure["kind"] == expected["failed"]["kind"] == "device_oom"
    assert "CUDA out of memory" in mw(f"logs {run_named('failed')}")
    assert run_named("grpo").name in mw("status")


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_keeps_its_layouts_and_times(project, name):
    stored = json.loads((project / f"{name}.json").read_text())
    opened = document(f"plan --load {name}.json")
    assert stored["format"] == "plan/1"
    assert (opened["order"], opened["iteration_s"]) == (stored["order"], stored["iteration_s"])
    for call, placed in stored["calls"].items():
        assert {key: opened["calls"][call][key] for key in placed} == placed


def test_a_baseline_still_gates(project):
    assert json.loads((project / "baseline.json").read_text())["format"] == "report/1"
    mw(f"gate {run_named('sweep-step_s1')} --baseline baseline.json")
    slower = mw(f"gate {run_named('sweep-step_s2')} --baseline baseline.json", status=1)
    assert "+100.0%" in slower


def test_a_profile_still_corrects_the_estimate(project):
    job = "--model llama-3-8b --gpus 8 --seq-len 4096 --global-batch 64 --zero 3 --micro-batch 1"
    plain = document(f"estimate {job}")["time_s"]
    calibrated = document(f"estimate {job} --profile profile.json")["time_s"]
    assert plain < 6 and calibrated == pytest.approx(8.2, rel=0.15)


def test_a_sweep_is_adopted_and_not_run_again(project, expected):
    before = sorted((project / "runs").rglob("attempts/*"))
    now = document("sweep sweep.yaml")
    assert sorted((project / "runs").rglob("attempts/*")) == before
    for row, then in zip(now["points"], expected["sweep"]["points"], strict=True):
        assert {key: row[key] for key in then} == then


@pytest.mark.parametrize("name", RESUMED_RUNS)
def test_a_checkpoint_goes_on_as_it_would_have(expected, name):
    steps = resumed_steps(name)
    assert [line["step"] for line in steps] == [3, 4]
    for now, then in zip(steps, expected["resumed"][name], strict=True):
        for key in {"loss", "grad_norm", "critic_loss", "reward", "tokens"} & set(then):
            assert now[key] == pytest.approx(then[key], rel=1e-4, abs=1e-6), key

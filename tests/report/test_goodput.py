"""Goodput, remarks on spikes and slowdowns, and how far a live run has come."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from measure.sample_logs import START, clock, megatron, summary, torchtitan
from pytest import approx

from meshwright.cli.console import _prefixed
from meshwright.report.load import load_report
from meshwright.views.run_page import report_page
from meshwright.views.run_text import report_text

# It times its own useful steps. The first attempt hangs after step 14, with step 10 saved.
DELAYED = """
import json, os, time
first = os.environ["MESHWRIGHT_ATTEMPT"] == "1"
time.sleep(0.5)
for step in range(1 if first else 11, 31):
    began = time.time()
    time.sleep(0.05)
    took = time.time() - began
    line = {"step": step, "steps": 30, "step_s": took, "loss": 2.5, "tokens": 100}
    print("[meshwright]", json.dumps(line), flush=True)
    if step % 10 == 0:
        print("Saving checkpoint", flush=True)
        time.sleep(0.4)
    if first and step == 14:
        time.sleep(600)
"""
PLAIN = """
import os, time
for step in range(1, 41):
    print(f"step {step}/1000 | loss: 2.5", flush=True)
    print("chatter\\n" * 3000)
while not os.path.exists(os.environ["MESHWRIGHT_RUN_DIR"] + "/go"):
    time.sleep(0.05)
"""


def mw(folder, *arguments):
    command = [sys.executable, "-m", "meshwright", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def start(folder, program, *options, role="", top=""):
    (folder / "train.py").write_text(program)
    (folder / "job.yaml").write_text(
        f"cluster: {{device: cpu}}\n{top}\n"
        f"roles: {{train: {{gpus: 1, run: [{sys.executable}, train.py], {role}}}}}\n"
    )
    return Path(json.loads(mw(folder, "run", "job.yaml", "--json", *options))["run_dir"])


def test_goodput_of_a_run_with_injected_delays(tmp_path):
    run = start(tmp_path, DELAYED, role="stall: 2s", top="restarts: 1")
    report = load_report(run)
    results = [json.loads(path.read_text()) for path in sorted(run.glob("attempts/*/result.json"))]
    whole_s = results[-1]["ended"] - results[0]["started"]
    spent = report.summary.time_spent
    assert sum(spent.values()) == approx(whole_s, abs=0.05)
    assert report.summary.goodput == approx(30 * report.summary.median_step_s / whole_s, abs=0.02)
    assert spent["startup_s"] >= 0.95 and spent["saving_s"] >= 1.1 and spent["hangs_s"] >= 1.9
    assert spent["lost_steps_s"] == approx(0.2, abs=0.15)
    assert "lost steps" in report_text(report) and "Goodput: " in report_page([report])
    assert "step 30 of 30, loss 2.5" in mw(tmp_path, "status", run)


def test_status_of_a_live_run_and_watching_it_end(tmp_path):
    run = start(tmp_path, PLAIN, "--detach")
    command = [sys.executable, "-m", "meshwright", "status", str(run), "--every", "0.2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert any(line.startswith("step 40 of 1,000, loss 2.5") for line in watcher.stdout)
        finally:
            (run / "go").touch()
        assert "succeeded" in watcher.stdout.read()


def dated(step, seconds, **options):
    return megatron(step, 2000, **options).replace("10:00:00.123456", clock(seconds))


def test_a_plain_log_with_saves_a_hang_and_a_restart(tmp_path):
    now = 86000 + 60
    text = f"[2026-01-01 {clock(86000)}] starting\n"
    for attempt, steps in enumerate((range(1, 131), range(101, 201))):
        now += attempt * 500
        text += START
        for step in steps:
            now += 2 + 300 * (step == 170)
            text += dated(step, now, total=200)
            if step % 50 == 0 and step < 200:
                text += f"saving checkpoint at iteration {step} to ckpt\n"
                now += 100
    (tmp_path / "job.log").write_text(text)
    report = load_report(tmp_path / "job.log")
    expected = {"steps_s": 400, "startup_s": 120, "saving_s": 300, "validation_s": 0}
    expected |= {"lost_steps_s": 60, "hangs_s": 300, "waiting_s": 440}
    assert report.summary.time_spent == approx(expected)
    assert report.as_json()["goodput"] == approx(400 / 1620)
    assert "Checkpoints take 19% of the time." in report_text(report)


@pytest.mark.parametrize("inside", [False, True])
def test_megatrons_save_timer_is_counted_once(inside):
    text = ""
    for step in range(10, 210, 10):
        saved = step % 50 == 10 and step > 10
        text += "    save-checkpoint ....: (29000.00, 30000.00)\n" if saved else ""
        text += megatron(step, 1000 + 3000 * (saved and inside))
    found = summary(text)
    assert (found.mean_step_s, found.time_spent["saving_s"]) == (1, 90)
    assert found.goodput == approx(200 / 290)


def test_a_save_between_timestamps_and_a_change_of_the_clock():
    text = "".join(
        torchtitan(step, step + 20 * (step > 10) - 3600 * (step > 20) + 7200)
        + ("Saving the checkpoint.\n" if step == 10 else "")
        for step in range(1, 31)
    )
    spent = summary(text).time_spent
    assert (spent["steps_s"], spent["saving_s"], spent["hangs_s"]) == approx((30, 20, 0))


def logged(times_s, losses, batches=None):
    rows = zip(times_s, losses, batches or [8] * len(losses), strict=True)
    lines = (megatron(n, 1000 * time, loss, batch) for n, (time, loss, batch) in enumerate(rows, 1))
    return summary("".join(lines), warmup=None)


@pytest.mark.parametrize("seed", range(12))
def test_remarks_follow_what_was_injected_and_not_the_noise(seed):
    random = np.random.default_rng(seed)
    count, noise = (60, 400, 2000)[seed % 3], (0.01, 0.05, 0.15, 0.3)[seed % 4]
    losses = (1 + 9 / np.arange(1, count + 1) ** 0.5) * random.lognormal(0, noise, count)
    times_s = random.lognormal(0, noise / 3, count)
    healthy = logged(times_s, losses)
    assert not healthy.loss_spikes and not healthy.slowdown and healthy.goodput > 0.98
    at = count * 2 // 3
    losses[at] = (1 + 9 / at**0.5) * (2 + 25 * noise)
    times_s[at:] *= 1.5
    found = logged(times_s, losses)
    assert [spike["step"] for spike in found.loss_spikes] == [at + 1]
    assert found.slowdown["first_step"] == approx(at + 1, abs=3)
    assert found.slowdown["step_s"] / found.slowdown["before_s"] == approx(1.5, rel=0.1)
    assert found.goodput > 0.98


def test_a_growing_batch_is_no_slowdown():
    batches = [8] * 50 + [32] * 50
    assert not logged([batch / 8 for batch in batches], [2.0] * 100, batches).slowdown


def test_a_progress_bar_leaves_no_empty_lines():
    drawn = b"\r 1/9\r    \r\r{'loss': 1}\n\n\r 1/2\x1b[A\n\x1b[A\r\n"
    assert _prefixed(drawn, b"> ") == b">  1/9\n> {'loss': 1}\n>  1/2\n"

import csv
import json

import numpy as np
import pytest

from meshwright import load_report
from meshwright.measure.gate import Limits
from meshwright.report import track
from meshwright.report.gating import gate_report, save_baseline
from meshwright.views.run_page import report_page
from meshwright.views.run_text import report_text
from meshwright.views.steps_csv import steps_csv


def write(path, rewards, evaluations, stderr=0.05):
    lines = []
    for step, reward in enumerate([None, *rewards]):
        if step:
            parts = {"reward/pass@1": reward, "reward/pass@2": 1.0}
            times = {"steps": len(rewards), "step_s": 9.0 if step == 1 else 2.0}
            lines.append({"step": step, **times, "reward": reward, **parts})
        if step in evaluations:
            errors = {"eval_change_stderr": stderr, "validation_s": 1.5}
            lines.append({"step": step, "eval_reward": evaluations[step], **errors})
    path.write_text("".join(f"[meshwright] {json.dumps(line)}\n" for line in lines))
    return load_report(path)


RISING = np.linspace(0.2, 0.8, 12).round(3).tolist()


def test_evaluations_reach_every_view_and_are_no_steps(tmp_path):
    report = write(tmp_path / "a.log", RISING, {0: 0.1, 6: 0.5, 12: 0.45})
    s = report.summary
    assert (s.steps, s.first_step, s.incomplete, s.restarts) == (12, 1, None, 0)
    assert report.log.records.columns["step_s"].tolist() == [9] + [2] * 11
    assert s.time_spent["validation_s"] == 4.5
    assert (s.last_eval_reward, s.best_eval_reward, s.best_eval_step) == (0.45, 0.5, 6)
    assert s.reward_parts["reward/pass@1"] == {"first": 0.2, "last": 0.8}
    assert [each["step"] for each in report.as_json()["evaluations"]] == [0, 6, 12]
    assert "0.1 to 0.45  (best 0.5, at step 6)" in report_text(report)
    assert "Held-out reward" in report_page([report])
    rows = list(csv.DictReader("".join(steps_csv(report)).splitlines()))
    assert [row["eval_reward"] for row in rows[:2] + rows[6:7]] == ["0.1", "", "0.5"]
    assert (rows[6]["reward/pass@2"], rows[6]["used"], rows[0]["used"]) == ("1", "1", "0")


@pytest.mark.parametrize(
    ("rewards", "last", "falls", "rises"),
    [(RISING, 0.6, True, True), (RISING, 0.75, False, False), ([0.4, 0.6] * 6, 0.6, True, False)],
)
def test_only_a_fall_beyond_noise_is_remarked(tmp_path, rewards, last, falls, rises):
    text = report_text(write(tmp_path / "a.log", rewards, {0: 0.8, 12: last}))
    assert ("held-out reward fell from 0.8 at step 0" in text) == falls
    assert ("while the training reward rose" in text) == rises


def test_a_gate_fails_a_worse_or_missing_evaluation_if_asked(tmp_path):
    save_baseline(write(tmp_path / "old.log", RISING, {0: 0.9, 12: 0.5}), tmp_path / "old.json")
    for found, passes in (({12: 0.49}, True), ({12: 0.9}, True), ({12: 0.4}, False), ({}, False)):
        report = write(tmp_path / "new.log", RISING, found)
        assert gate_report(report, tmp_path / "old.json", Limits(evaluation=0.05)).passed == passes


def test_a_tracker_gets_an_evaluation_that_follows_a_step_already_sent(tmp_path, monkeypatch):
    sent = []

    class Recorder:
        def __init__(self, *_):
            self.send = sent.extend

    monkeypatch.setitem(track.TRACKERS, "recorder", Recorder)
    tracking = track.Tracking(["recorder"], tmp_path)
    for found in ({0: 0.1}, {0: 0.1, 12: 0.3}, {0: 0.1, 12: 0.3}):
        tracking.update(write(tmp_path / "a.log", RISING, found))
    assert [(step, x["eval_reward"]) for step, x in sent if "eval_reward" in x] == [
        (0, 0.1),
        (12, 0.3),
    ]
    assert sum("reward/pass@1" in values for _, values in sent) == 12

"""Which NaNs end a job, as its own watch and a report each see them."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from measure.sample_logs import START, STEP_LINES, maxtext, megatron, summary

from meshwright.agent.role_output import mentions_non_finite
from meshwright.measure.loss_log import LossLog, loss_readers

WITH_LOSS = [name for name in STEP_LINES if name not in ("deepspeed", "deepspeed of 2021")]


def spoiled(name, step):
    text = STEP_LINES[name](step)
    for loss in ("3.250000E+00", "3.2500e+00", "3.250000", "3.2500", "3.250", "3.25"):
        text = text.replace(loss, "nan")
    return text


def follow(path, records):
    """Return after how many records the watch stops the job, and what it says at the end."""
    log = LossLog(path, loss_readers(None))
    with path.open("w", buffering=1) as file:
        for count, record in enumerate(records, 1):
            file.write(record)
            if found := log.look(ended=False):
                return count, found
    return None, log.look(ended=True)


@pytest.mark.parametrize("name", WITH_LOSS)
def test_every_dialect_is_stopped_after_ten_records(tmp_path, name):
    records = [STEP_LINES[name](n) if n < 10 else spoiled(name, n) for n in range(1, 30)]
    count, found = follow(tmp_path / "log", records)
    assert mentions_non_finite(records[9].encode())
    assert (count, found.diagnosis.step) == (19, 10)
    assert ("Loss: nan" if name == "nemo-rl" else "10") in found.line
    assert summary("".join(records[:count])).failure == found.diagnosis


def test_losses_that_megatron_and_the_trainer_hide(tmp_path):
    omitted = [megatron(n, 100, 2.5 if n < 5 else None) for n in range(1, 20)]
    line = "{'loss': %s, 'grad_norm': %s, 'learning_rate': 1e-05, 'epoch': %s}\n"
    zeroed = [line % ((2.5, 1, n) if n < 5 else (0.0, "nan", n)) for n in range(1, 20)]
    assert follow(tmp_path / "a", omitted)[0] == follow(tmp_path / "b", zeroed)[0] == 14


HEALTHY = {
    "one NaN": [maxtext(n, 1, math.nan if n == 7 else 2) for n in range(20)],
    "fp16 finds its loss scale": [maxtext(n, 1, math.inf if n < 33 else 2) for n in range(40)],
    "Megatron skips steps": [megatron(n, 9, None, skipped=1) for n in range(1, 60)],
    "an empty batch now and then": [maxtext(n, 1, 2 if n % 5 else math.nan) for n in range(21)],
    "a NaN gradient": [f"{{'loss': 2.5, 'grad_norm': nan, 'epoch': {n}}}\n" for n in range(60)],
    "a restart": [*(maxtext(n, 1, math.nan) for n in range(5, 9)), START, maxtext(5, 1)],
    "an evaluation": [
        f'[meshwright] {{"step": {n}, "eval": {{"loss": NaN}}, "kl": NaN, "loss": 2}}\n'
        for n in range(60)
    ],
    "other plain losses": [
        f"step {n} eval loss nan\nEval step {n}: loss nan\nstep {n} aux_loss: nan\n"
        f"step {n} aux loss nan\nstep {n} loss nan, skipping the batch\n"
        for n in range(60)
    ],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_left_alone(tmp_path, name):
    assert follow(tmp_path / "log", HEALTHY[name]) == (None, None)
    assert summary("".join(HEALTHY[name])).failure is None


def test_a_job_that_never_has_a_loss_or_logs_rarely(tmp_path):
    assert follow(tmp_path / "a", [maxtext(n, 1, math.nan) for n in range(99)])[0] == 50
    sparse = [maxtext(n, 1, math.nan if n else 2) for n in range(0, 5000, 500)]
    assert follow(tmp_path / "b", sparse)[0] == 4


@settings(max_examples=25)
@given(st.lists(st.booleans(), min_size=1, max_size=25))
def test_the_watch_and_the_report_agree(tmp_path_factory, bad):
    records = [maxtext(n, 1, math.nan if each else 2) for n, each in enumerate(bad)]
    count, found = follow(tmp_path_factory.mktemp("log") / "log", records)
    assert summary("".join(records[:count])).failure == (found and found.diagnosis)
    assert found is None or bad[:count][-1]


def test_ordinary_words_do_not_wake_the_watch():
    assert not mentions_non_finite(b"INFO nanotron finance inference Hunan 10 nanoseconds")
    assert all(map(mentions_non_finite, (b"loss=NaN,", b"-Infinity}", b"loss:inf\n", b"NAN |")))

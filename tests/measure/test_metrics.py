import random

import pytest
from measure.sample_logs import OOM, maxtext, megatron, megatron_log, memory, summary

from meshwright.cost.flops import train_flops
from meshwright.measure.gate import Limits, MeasuredRun, judge
from meshwright.measure.work import Work
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.devices import find_device

FIVE = megatron_log([6125.3, 1149.7, 689.6, 670.6, 696.7])


def test_warm_up_is_left_out_by_default():
    found = summary(FIVE, warmup=None)
    assert found.samples_per_s == pytest.approx(11.67, abs=0.01)
    assert (found.steps, found.used_first_step, found.used_last_step) == (5, 3, 5)
    assert summary(FIVE).samples_per_s == pytest.approx(4.29, abs=0.01)


def test_a_falsely_fast_step_is_warm_up_too():
    text = "".join(maxtext(n, s) for n, s in enumerate([45, 0.3, 5.7, 5.6, 5.7, 5.7, 5.7, 5.7]))
    assert summary(text, warmup=None).used_first_step == 2


def test_a_later_slowdown_is_not_hidden():
    found = summary(megatron_log([100] * 20 + [130] * 20 + [900]), warmup=None)
    assert (found.used_steps, found.max_step_s) == (40, 0.9)


def test_the_users_choice_of_steps():
    text = megatron_log(range(1, 301))
    assert summary(text, warmup=100).mean_step_s == pytest.approx(0.2005)
    found = summary(text, warmup=None, window=(101, 200))
    assert (found.used_steps, found.median_step_s) == (100, pytest.approx(0.1505))
    assert found.p95_step_s == pytest.approx(0.19505)
    assert summary(text, warmup=300).mean_step_s is None


def test_a_batch_that_changes():
    text = megatron_log([100] * 6, batch=8) + megatron_log([300] * 6, first=7, batch=32)
    found = summary(text, warmup=None)
    assert found.samples_per_s == pytest.approx((5 * 8 + 6 * 32) / (0.5 + 1.8))
    assert found.global_batch == 32 and found.batches["8"]["steps"] == 5


def test_mfu_uses_the_planners_flops():
    work = Work(resolve_model("llama-3-8b"), 4096, None, 8, find_device("h100"))
    found = summary(megatron(1, 1000, batch=16), work=work)
    assert found.tokens_per_s == 16 * 4096
    assert found.tflops_per_gpu == pytest.approx(2 * train_flops(work.model, 4096) / 1e12)
    assert found.mfu == pytest.approx(found.tflops_per_gpu / work.device.bf16_tflops)


def failed(run, baseline, **limits):
    samples = [MeasuredRun("", summary(text, warmup=None)) for text in (run, baseline)]
    return [check.name for check in judge(*samples, Limits(**limits)).checks if not check.passed]


def test_the_gate_tells_noise_from_a_slowdown():
    rng = random.Random(0)

    def sample(factor):
        times = [1000 * factor * rng.gauss(1, 0.03) for _ in range(50)]
        return MeasuredRun("", summary(megatron_log(times), warmup=None))

    same, slow = ([sample(factor) for _ in range(25)] for factor in (1, 1.1))
    assert all(judge(run, baseline).passed for run in same for baseline in same)
    assert not any(judge(run, baseline).passed for run in slow for baseline in same)


def test_what_fails_the_gate():
    steps = megatron_log([100] * 30)
    good = steps + memory(1000)
    assert failed(megatron_log([104] * 30) + memory(1090), good) == []
    assert failed(megatron_log([106] * 30) + memory(1000), good) == ["step time"]
    assert failed(megatron_log([106] * 30) + memory(1000), good, step_time=0.1) == []
    assert failed(steps + memory(1105), good) == ["peak memory"]
    assert failed(steps, good) == ["peak memory", "reserved memory"]
    assert failed(good + OOM, good) == ["outcome"]
    assert failed(good + megatron(31, 100, None), good) == ["outcome"]
    assert failed(megatron_log([100] * 9) + memory(1000), good) == ["steps"]
    assert failed(megatron_log([100] * 30, loss=None), steps) == ["loss"]
    assert failed(megatron_log([100] * 30, batch=4), steps) == ["step time"]
    assert failed(megatron_log([100, 100, 100, 2000] * 8), steps) == ["step time"]


def test_the_loss_gate_allows_noise_and_not_drift():
    rng = random.Random(0)

    def sample(drift, noise):
        losses = [
            (n, (3 - n / 100) * (1 + drift * n / 50 + rng.gauss(0, noise))) for n in range(50)
        ]
        return MeasuredRun("", summary(FIVE), losses)

    def passes(*run, noise=0):
        return judge(sample(*run), sample(0, noise), Limits(loss=0.01)).passed

    assert passes(0.009, 0) and not passes(0.012, 0) and not passes(-0.012, 0)
    assert passes(0, 0.01, noise=0.01) and not passes(0.08, 0.01, noise=0.01)


def test_an_evaluations_figure_keeps_its_fraction_whatever_it_is_named():
    step = '[meshwright] {"step": 1, "step_s": 1.0, "eval_reward/per_step": 0.5, "eval_rows": 8}\n'
    assert summary(step).evaluations == [{"step": 1, "eval_reward/per_step": 0.5, "eval_rows": 8}]

"""Timing on an accelerator: against simulated ones and, where there is one, a real GPU."""

import os
from types import SimpleNamespace

import pytest
import torch
from beds import cuda
from evolve.kernels import FAST, PROBLEM, TRITON, solution, unary

from meshwright.agent.environment import visible_devices
from meshwright.agent.leases import listed_devices
from meshwright.agent.processes import memory_file
from meshwright.engines.evolve.evaluator import Evaluator
from meshwright.engines.evolve.settings import Evaluation
from meshwright.engines.evolve.tasks import load_task
from meshwright.workloads.evolve import tensors
from meshwright.workloads.evolve.kernel_worker import KernelWorker
from meshwright.workloads.evolve.sandbox import EvaluationFailed
from meshwright.workloads.evolve.timing import CallTiming, verified_seconds

REAL_MASK = visible_devices("nvidia", os.environ)  # Read before the fixtures hide all GPUs.


class Streams:
    """A device whose launches return at once. `free` says when each stream will be done."""

    def __init__(self):
        self.now, self.free = 0.0, {"main": 0.0, "side": 0.0}

    def launch(self, stream, seconds):
        self.free[stream] = max(self.free[stream], self.now) + seconds

    def synchronize(self):
        self.now = max(self.now, *self.free.values())

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda last: 1000 * (last.at - event.at))
        event.record = lambda: setattr(event, "at", max(self.now, self.free["main"]))
        event.synchronize = lambda: setattr(self, "now", max(self.now, event.at))
        return event


@pytest.mark.parametrize("stream", ["main", "side"])
def test_work_on_a_side_stream_is_timed_like_any_other(stream):
    device, worker = Streams(), KernelWorker(None, None, -1)
    vars(worker).update(
        _accelerator=device,
        _wait=device.synchronize,
        _now=lambda: device.now,
        _flush=SimpleNamespace(zero_=lambda: device.launch("main", 9)),
        _kernel=lambda: device.launch(stream, 2),
        _arguments=(),
    )
    assert worker._run_on_device() == 2


def test_a_reported_time_is_believed_only_as_far_as_the_judge_saw_it():
    reference = [CallTiming(10, 11, 14)] * 5
    assert verified_seconds([CallTiming(2, 3.2, 6.5)] * 5, reference) == 2
    assert verified_seconds([CallTiming(6, 11, 14)] * 5, reference) == 9.5
    assert verified_seconds([CallTiming(2, 3, 14)] * 5, reference) == 8
    # One slow turn is the machine's doing, and all of them the candidate's.
    assert verified_seconds([CallTiming(2, 3, 6)] * 4 + [CallTiming(2, 300, 600)], reference) == 2
    # On a busy host, a device's clock may show more than the judge's.
    assert verified_seconds([CallTiming(2, 1, 1)] * 5, [CallTiming(20, 1, 1)] * 5) == 2
    waited = [CallTiming(2, 3, 7), CallTiming(20, 3, 7), CallTiming(20, 3, 7)]
    assert verified_seconds([CallTiming(2, 3, 8)] * 3, waited) == 2
    with pytest.raises(EvaluationFailed, match="but took"):
        verified_seconds([CallTiming(0.1, 11, 14)] * 5, reference)


def test_tensors_cross_in_chunks(monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 64)
    file = tensors.TensorFile(descriptor := memory_file("tensors"), torch.device("cpu"))
    sent = [torch.rand(7, 9).T, torch.tensor(True), torch.empty(0, 3), torch.arange(50)[::49][1:]]
    sent += [torch.rand(33).bfloat16(), torch.rand(9, dtype=torch.cfloat).conj()]
    forms = [tensors.form_of(each) for each in sent]
    end = file.write(sent, 3)
    assert all(map(torch.equal, file.read(forms, 3), sent))
    assert all(map(tensors.same_bits, sent, file.chunks(forms, 3)))
    sent[0][-1, -1] += 1
    assert not tensors.same_bits(sent[0], next(file.chunks(forms, 3)))
    assert tensors.mismatch(next(file.chunks(forms, 3)), sent[0], 1e-4).startswith("1 of 63")
    os.truncate(descriptor, end - 1)
    with pytest.raises(EOFError):
        list(file.read(forms, 3))
    os.close(descriptor)


def on_emulated_gpu(task, monkeypatch, **options):
    monkeypatch.setenv("PYTHONPATH", cuda.python_path())
    return Evaluator(task, Evaluation(trials=3, **options), listed_devices(["0"]))


@pytest.mark.slow
def test_the_reference_is_exact_on_a_gpu_and_cheats_still_fail(tmp_path, monkeypatch):
    # The emulated device has no TF32, so the reference shows the switch in its result.
    rounded = "x * (1 + 1e-3 * torch.backends.cudnn.allow_tf32)"
    (tmp_path / "problem.py").write_text(unary(rounded))
    with on_emulated_gpu(load_task(tmp_path / "problem.py"), monkeypatch) as judge:
        assert judge.evaluate(unary("x * x.is_cuda")).ok
        assert judge.evaluate(unary("x.cpu()")).status == "wrong"
        assert judge.evaluate(unary("(x + 0, x.zero_())[0]")).status == "cheat"


@pytest.mark.slow
def test_on_a_gpu_each_sandbox_draws_trimuls_inputs(monkeypatch):
    task = load_task("trimul", sizes={"max_n": 5, "max_dim": 8, "hidden": 6})

    def with_line(line):
        return task.program.replace("    z = norm(", f"    {line}\n    z = norm(")

    with on_emulated_gpu(task, monkeypatch) as judge:
        assert judge.evaluate(with_line("torch.set_default_dtype(torch.float64)")).ok
        assert "changed its inputs" in judge.evaluate(with_line("x = x.mul_(2) / 2")).message
        remembers = with_line("x = globals().setdefault(x.shape, x.clone())")
        assert judge.evaluate(remembers).status == "wrong"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.timeout(1200)
def test_candidates_score_on_a_gpu(tmp_path):
    lender = listed_devices(REAL_MASK.ids[:1] if REAL_MASK else ["0"])
    (tmp_path / "problem.py").write_text(
        PROBLEM.replace("len(scale))", "len(scale), device=x.device)")
    )
    aside = ("with torch.cuda.stream(torch.cuda.Stream()):", "    torch.cuda._sleep(10**8)")
    with Evaluator(load_task(tmp_path / "problem.py"), lender=lender) as judge:
        assert judge.evaluate(TRITON).ok
        assert judge.evaluate(solution(*aside, f"return {FAST}")).score < 0.1
    exact = unary("torch.conv2d(x.double(), x[:8, :, :3, :3].double()).float()", name="ModelNew")
    convolution = unary("torch.conv2d(x, x[:8, :, :3, :3])", "torch.randn(16, 64, 32, 32) / 24")
    (tmp_path / "convolution.py").write_text(convolution)
    with Evaluator(load_task(tmp_path / "convolution.py"), lender=lender) as judge:
        assert judge.evaluate(exact).ok
    with Evaluator(task := load_task("trimul"), lender=lender) as judge:
        assert judge.evaluate(task.program).score == pytest.approx(1, abs=0.1)

"""`make check-gpu`: run every GPU path, and compare predicted with measured time and memory.

It needs no network. With --rehearse it runs at toy size on two emulated devices, which tests this
script and says nothing about a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from math import isclose
from pathlib import Path
from statistics import median

from beds import cuda
from evolve.kernels import PROBLEM, TRITON
from gpu import jobs

from meshwright import MeshwrightError, load_report
from meshwright.base.units import GIB
from meshwright.compile.machine import present_devices
from meshwright.views.table import Table

ROOT = Path(__file__).parents[2]
COMMAND_LIMIT_S = 420
# Layouts add in different orders, and fp32 rounds less than bf16.
LOSS_TOLERANCE = 0.01


class CheckFailed(Exception):
    pass


class CheckSkipped(Exception):
    pass


def require(holds, fault):
    if not holds:
        raise CheckFailed(fault)


class GpuChecks:
    def __init__(self, folder, devices, rehearses):
        self._folder, self._devices, self._rehearses = folder, devices, rehearses
        self._sizes = jobs.TOY if rehearses else jobs.REAL
        self._gpus = max(count for count in (1, 2, 4, 8) if count <= len(devices))
        self._losses = None
        self.reports = {}

    def by_name(self):
        layouts = jobs.layouts(self._sizes, self._gpus)
        return {
            "node check": self.node_check,
            "leases": self.leases,
            "probe": self.probe,
            **{name: partial(self.layout, name, recipe) for name, recipe in layouts.items()},
            "checkpoint and resume": self.resume,
            "vLLM": self.vllm,
            "evolve": self.evolve,
            "kernel judge": self.kernel_judge,
            "tests that need a GPU": self.tests,
        }

    def _python(self, *arguments, cwd=None):
        argv = [sys.executable, *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": COMMAND_LIMIT_S}
        done = subprocess.run(argv, cwd=cwd or self._folder, **options)
        last_lines = "\n".join((done.stdout + done.stderr).splitlines()[-30:])
        require(not done.returncode, f"{' '.join(argv[1:])} failed:\n{last_lines}")
        return done.stdout

    def _mw(self, *arguments):
        return self._python("-m", "meshwright", *arguments)

    def _run(self, recipe):
        """Run a recipe as a user would, and return its report."""
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self._folder))
        (folder / "job.yaml").write_text(json.dumps(recipe))
        self._mw("run", folder / "job.yaml", "--out", folder / "runs")
        (run,) = (folder / "runs").iterdir()
        return load_report(run)

    def node_check(self):
        self._mw("nodes", "check")

    def leases(self):
        show = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
        if not self._rehearses:
            show += "; import torch; assert torch.ones(1, device='cuda').item()"
        last = self._devices[-1]
        seen = self._mw("lease", "--gpus", last, "--", sys.executable, "-c", show).strip()
        require(seen == last, f"the command was to have device {last}, and had {seen}")

    def probe(self):
        # Its products are too large for an emulated device.
        device = ["--device", "cpu"] if self._rehearses else []
        self._mw("calibrate", "--probe", *device, "--out", "profile.json")

    def layout(self, name, recipe):
        report = self.reports[name] = self._run(recipe)
        summary, steps = report.summary, report.log.details
        require(summary.device_used_bytes, "the run logged no device memory")
        if "flow" in recipe:
            ratios = [step["importance"] for step in steps]
            alike = all(isclose(ratio, 1, abs_tol=0.05) for ratio in ratios)
            require(alike, f"the trainer's probabilities are {ratios} of the sampler's")
            return
        losses = [step["loss"] for step in steps]
        self._losses = self._losses or losses
        # Adapters start from the same model, and then learn otherwise.
        compared = losses[:1] if "lora_rank" in recipe["plan"] else losses
        _require_close(compared, self._losses, "the first layout")

    def resume(self):
        whole = self._run(jobs.resumable(self._sizes, 1, steps=4))
        stopped = self._run(jobs.resumable(self._sizes, self._gpus, steps=2)).run.path
        self._mw("resume", stopped, "roles.main.settings.steps=4")
        _require_close([load_report(stopped).summary.last_loss], [whole.summary.last_loss], "a run")
        require((stopped / "checkpoints/main/model/config.json").exists(), "no model was saved")

    def vllm(self):
        python = os.environ.get("VLLM_PYTHON")
        if self._rehearses or not (python or find_spec("vllm")):
            raise CheckSkipped(
                "it needs a GPU, and vLLM here or in the Python that VLLM_PYTHON names"
            )
        settings = {"rollout": "vllm"} | ({"vllm_python": python} if python else {})
        self.layout("grpo, vLLM", jobs.rl(self._sizes, "grpo", self._gpus, **settings))

    def evolve(self):
        steps = self._run(jobs.evolve(self._sizes)).log.details
        require(steps[-1].get("peak_bytes"), "the advisor was not trained")

    def kernel_judge(self):
        problem = PROBLEM.replace("len(scale))", "len(scale), device=x.device)")
        (self._folder / "problem.py").write_text(problem)
        (self._folder / "triton_kernel.py").write_text(TRITON)
        programs = ["problem.py"] if self._rehearses else ["problem.py", "triton_kernel.py"]
        device = ["--gpus", self._devices[0], "--set", "timings=10"]
        self._mw("score", "problem.py", *programs, *device)

    def tests(self):
        """Side streams, TF32, Triton, and TriMul at full size within its time limit."""
        chosen = ["tests/evolve/test_devices.py::test_candidates_score_on_a_gpu"]
        if "skipped" in self._python("-m", "pytest", "-q", *chosen, cwd=ROOT):
            require(self._rehearses, "pytest skipped them: torch sees no GPU")
            raise CheckSkipped("they need a real GPU")


def _require_close(losses, wanted, whose):
    close = partial(isclose, rel_tol=LOSS_TOLERANCE)
    require(all(map(close, losses, wanted)), f"the losses are {losses}, and {whose} had {wanted}")


def comparison(reports):
    """Return the table of predicted and measured figures, with the median error of each."""
    rows, errors = [], []
    for name, report in reports.items():
        memory = {figure.kind: figure for figure in report.memory}
        pairs = [(report.predicted_step_s, report.summary.median_step_s)]
        pairs += [
            (memory[kind].predicted_bytes / GIB, memory[kind].measured_bytes / GIB)
            for kind in ("allocated", "reserved")
        ]
        errors.append([predicted / measured - 1 for predicted, measured in pairs])
        cells = [f"{a:.3g} / {b:.3g} ({a / b - 1:+.0%})" for a, b in pairs]
        outside = (report.summary.device_used_bytes - report.summary.reserved_bytes) / GIB
        rows.append((name, str(report.plan.used_gpus), *cells, f"{outside:.2f}"))
    medians = [f"{median(map(abs, column)):.0%}" for column in zip(*errors, strict=True)]
    header = ("Predicted / measured", "GPUs", "Step s", "Allocated GiB", "Reserved GiB")
    return Table((*header, "Outside the allocator"), [*rows, ("Median error", "", *medians, "")])


def _emulate_devices(folder):
    tools = Path(__file__).with_name("rehearsal")
    os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"
    os.environ |= {"PYTHONPATH": cuda.python_path(), "MESHWRIGHT_LEASE_DIR": str(folder / "leases")}
    os.environ |= {"CUDA_VISIBLE_DEVICES": "0,1", "OMP_NUM_THREADS": "1"}


def _outcome(check):
    try:
        check()
    except CheckSkipped as reason:
        return f"skipped: {reason}"
    except (CheckFailed, MeshwrightError, subprocess.TimeoutExpired) as fault:
        return f"FAILED: {fault}"
    return "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the checks whose names hold one of these")
    parser.add_argument("--rehearse", action="store_true", help="run on emulated devices")
    parser.add_argument("--gpus", type=int, default=8, help="use at most this many")
    options = parser.parse_args()
    if not (options.rehearse or present_devices("nvidia", os.environ).count):
        return "check-gpu needs an NVIDIA GPU, and finds none. `make rehearse-gpu` needs none."
    folder = Path(tempfile.mkdtemp(prefix="check-gpu-"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.rehearse:
        _emulate_devices(folder)
    devices = present_devices("nvidia", os.environ).ids[: options.gpus]
    checks, began, failed = GpuChecks(folder, devices, options.rehearse), time.monotonic(), []
    chosen = {
        name: check
        for name, check in checks.by_name().items()
        if any(word in name for word in options.only or [""])
    }
    if not chosen:
        return f"no such check. There are: {'; '.join(checks.by_name())}"
    for name, check in chosen.items():
        started, outcome = time.monotonic(), _outcome(check)
        print(f"{name:24} {time.monotonic() - started:4.0f} s  {outcome}", flush=True)
        failed += [name] if outcome.startswith("FAILED") else []
    if reports := {name: each for name, each in checks.reports.items() if name not in failed}:
        print(f"\n{comparison(reports).markdown()}")
    if options.rehearse:
        print("\nThis was a rehearsal on emulated devices. Its figures say nothing about a GPU.")
    print(f"\nIt took {time.monotonic() - began:.0f} s. The runs are in {folder}.")
    return f"Failed: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())

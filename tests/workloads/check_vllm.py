"""The rl and evolve engines with real vLLM on CPUs, through `mw`: `make check-vllm`.

Every job runs in a network namespace that has only loopback. Each test prints its figures.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from beds.bed import marked_processes, wait_until

ROOT = Path(__file__).parents[2]
VLLM_PYTHON = os.environ.get("MESHWRIGHT_VLLM_PYTHON", str(ROOT / ".venv-vllm/bin/python"))
TASK = Path(__file__).with_name("task.py")
# vLLM's attention for CPUs needs heads of 32 or more.
SMALL = {"layers": 2, "hidden": 128, "heads": 4, "kv_heads": 2, "ffn": 256, "vocab": 256}
BATCH = {"global_batch": 2, "samples_per_prompt": 4, "prompt_len": 4, "response_len": 8}
RL = {"prompts": f"{TASK}:prompts", "reward": f"{TASK}:graded", "lr": 0.003}
FP32_GAP = 1e-4
WITHHOLDING = """
import itertools, runpy
from meshwright.workloads.rollout.vllm_rollout import VllmRollout

receive, step = VllmRollout.receive, itertools.count(1)
VllmRollout.receive = lambda *given: receive(*given) if next(step) < {step} else 0.0
runpy.run_module("meshwright.workloads.{engine}", run_name="__main__")
"""
# The run waits in its third step for as long as the file `hold` exists.
HOLDING_REWARD = """
import os, pathlib, time

def reward(response_ids):
    while os.path.exists("hold") and any(pathlib.Path().glob("runs/*/*/job/step-*2/*.json")):
        pathlib.Path("held").touch()
        time.sleep(0.1)
    return sum(response_ids) / 1000
"""
EVOLVE_TASK = {
    "task.yaml": "description: Go.\nchoices: {x: [1, 2, 3, 4, 5, 6, 7, 8, 9]}\n",
    "initial_program.py": "# EVOLVE-BLOCK-START\nx = 1\n# EVOLVE-BLOCK-END\n",
    "evaluator.py": "import runpy\n\ndef evaluate(path):\n"
    "    return {'combined_score': runpy.run_path(path)['x']}\n",
}


def write_recipe(bed, engine, settings, *, gpus=1, withheld_step=0, **recipe):
    """Write a job's recipe. As a control, vLLM does not get the weights for `withheld_step`."""
    settings = settings | {"rollout": "vllm", "vllm_python": VLLM_PYTHON}
    role = {"engine": engine, "gpus": gpus, "settings": settings}
    if withheld_step:
        program = WITHHOLDING.format(step=withheld_step, engine=engine)
        role["run"] = [sys.executable, "-c", program]
    recipe = {"model": SMALL, "batch": BATCH, "cluster": {"device": "cpu"}} | recipe
    (bed.folder / "job.yaml").write_text(json.dumps(recipe | {"roles": {"job": role}}))


def run_of(bed):
    (run,) = (bed.folder / "runs").glob("job-*")
    return run


def log_of(bed, attempt=1):
    return (run_of(bed) / f"attempts/{attempt}/logs/job.0.log").read_text()


def lines_of(bed, attempt=1):
    return [json.loads(x) for x in re.findall(r"^\[meshwright\] (.*)", log_of(bed, attempt), re.M)]


def gaps_of(bed, attempt=1):
    """Return each step's mean distance between vLLM's log-probabilities and the trainer's."""
    gaps = [line["log_prob_gap"] for line in lines_of(bed, attempt) if "log_prob_gap" in line]
    # A gap that ends the run is in the error, and has no step line.
    gaps += map(float, re.findall(r"differ from the trainer's by (\S+)", log_of(bed, attempt)))
    print("gap in each step:", *(f"{gap:.2g}" for gap in gaps))
    return gaps


def processes(bed, named=""):
    """Return the ids of the bed's processes that have an argument which ends in `named`."""
    found = marked_processes(f"MESHWRIGHT_LEASE_DIR={bed.folder}")
    return [pid for pid, command in found.items() if f"{named} ".encode() in command]


def bf16_error(model, samples):
    """Return the mean distance between transformers' own log-probabilities in bf16 and in fp32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, scores = AutoTokenizer.from_pretrained(model), []
    for dtype in (torch.float32, torch.bfloat16):
        net, found = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), []
        for sample in samples:
            prompt, response = (tokenizer.encode(sample[key]) for key in ("prompt", "response"))
            with torch.no_grad():
                logits = net(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            found.append(logits.float().log_softmax(-1)[range(len(response)), response])
        scores.append(torch.cat(found))
    return float((scores[0] - scores[1]).abs().mean())


def test_a_pretrained_model_agrees_within_bf16_error_only_if_it_gets_the_update(loopback):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    digits = ROOT / "examples/digits.py"
    settings = {"prompts": f"{digits}:prompts", "reward": f"{TASK}:graded", "lr": 1e-4}
    settings |= {"steps": 4, "chat_template": False, "ignore_eos": True, "save": False}
    batch = {"global_batch": 1, "samples_per_prompt": 4, "prompt_len": 8, "response_len": 12}
    job = {"model": model, "batch": batch, "plan": {"dtype": "bf16"}}
    write_recipe(loopback, "rl", settings, withheld_step=4, **job)
    done = loopback.mw("run", "job.yaml")
    assert len(gaps := gaps_of(loopback)) == 4, done.stdout + done.stderr
    stored = run_of(loopback).glob("checkpoints/job/samples/step-*[12].json")
    error = bf16_error(
        model, [x for path in stored for x in json.loads(path.read_text())["samples"]]
    )
    print(f"transformers in bf16 against fp32: {error:.2g}")
    # Both sides round, each in its own way.
    assert max(gaps[:3]) < 2 * error
    assert gaps[3] > 4 * error
    assert not processes(loopback)


def test_adapters_reach_a_vllm_with_tensor_parallelism(loopback):
    settings = RL | {"steps": 4, "kl": 0.01, "temperature": 0.7, "top_k": 50, "save": False}
    pins = {"actor_generate": {"gpus": 2, "tp": 2}, "actor_train": {"gpus": 2, "dp": 2, "zero": 3}}
    plan = {"lora_rank": 4, "pins": pins}
    write_recipe(loopback, "rl", settings, gpus=2, withheld_step=4, plan=plan)
    done = loopback.mw("run", "job.yaml")
    assert len(gaps := gaps_of(loopback)) == 4, done.stdout + done.stderr
    assert max(gaps[:3]) < FP32_GAP < gaps[3] / 100
    assert not processes(loopback)


def test_the_advisor_of_evolve_gets_each_update(loopback):
    (loopback.folder / "task").mkdir()
    for name, text in EVOLVE_TASK.items():
        (loopback.folder / "task" / name).write_text(text)
    settings = {"task": "task", "islands": 8, "groups": 6, "steps": 4, "lr": 0.003}
    batch = {"prompt_len": 16, "response_len": 1}
    write_recipe(loopback, "evolve", settings, withheld_step=4, batch=batch)
    done = loopback.mw("run", "job.yaml")
    assert len(gaps := gaps_of(loopback)) == 4, done.stdout + done.stderr
    assert max(gaps[:3]) < FP32_GAP < gaps[3] / 100
    assert not processes(loopback)


@contextmanager
def held_in_step_3(bed, settings):
    """Start a run, and yield its `mw` once it has a checkpoint and waits for a reward."""
    (bed.folder / "holding.py").write_text(HOLDING_REWARD)
    (bed.folder / "hold").touch()
    settings = RL | settings | {"reward": "holding.py:reward", "reward_timeout": "10m"}
    settings |= {"steps": 5, "checkpoint_steps": 2}
    write_recipe(bed, "rl", settings, env={"VLLM_LOGGING_LEVEL": "INFO"})
    with bed.start_mw("run", "job.yaml", stderr=subprocess.STDOUT) as mw:
        wait_until(lambda: (bed.folder / "held").exists() or mw.poll() is not None, 600)
        assert mw.poll() is None, mw.stdout.read()
        yield mw


def test_a_run_fails_when_vllm_dies_and_resumes_with_its_evaluations(loopback):
    with held_in_step_3(loopback, {"eval_data": RL["prompts"], "eval_steps": 5}) as mw:
        os.kill(*processes(loopback, "vllm_program.py"), signal.SIGKILL)
        (loopback.folder / "hold").unlink()
        said = mw.stdout.read()
    print(said[-3000:])
    assert mw.returncode == 1
    last_line = re.findall(r"^\[vllm\] (.+)", log_of(loopback), re.M)[-1]
    assert last_line in said.partition("vLLM was killed by signal 9. Its last lines:")[2]

    loopback.mw("resume", run_of(loopback), check=True)
    lines = lines_of(loopback, 2)
    assert [line["step"] for line in lines if "loss" in line] == [3, 4, 5]
    assert max(gaps_of(loopback, 2)) < FP32_GAP
    assert "eval_reward" in log_of(loopback, 2)
    assert not processes(loopback)


def test_vllm_listens_on_loopback_only_and_ends_with_a_killed_rank(loopback):
    with held_in_step_3(loopback, {}) as mw:
        (vllm,) = processes(loopback, "vllm_program.py")
        inner_pid = re.search(r"NSpid:.*\t(\d+)", Path(f"/proc/{vllm}/status").read_text())[1]
        listening = loopback.run("ss", "-Hlntup", check=True).stdout.splitlines()
        addresses = [line.split()[4] for line in listening if f"pid={inner_pid}," in line]
        print("vLLM listens at", *addresses)
        assert addresses and all(address.startswith("127.") for address in addresses)
        for pid in processes(loopback, "meshwright.workloads.rl"):
            os.kill(pid, signal.SIGKILL)
        mw.communicate()
    wait_until(lambda: not processes(loopback), 10)

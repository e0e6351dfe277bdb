"""`rollout: vllm`, against a stand-in. check_vllm.py has the checks with the real vLLM."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from beds.bed import marked_processes, wait_until
from workloads.ranks import TINY, at, make_plan, run

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.units import GIB
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.engines import Role, find_engine
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.workloads.rollout.interface import check_agreement
from meshwright.workloads.rollout.vllm_process import VllmProcess, vllm_environment

STANDIN = Path(__file__).with_name("vllm_standin")
TASK = Path(__file__).with_name("task.py")
RL = {"prompts": f"{TASK}:prompts", "reward": f"{TASK}:graded", "rollout": "vllm", "lr": 0.01}
BATCH = {"global_batch": 2, "samples_per_prompt": 2, "prompt_len": 3, "response_len": 6}


def python_with(folder, path):
    """Return the Python of another environment, which has what lies in `path`."""
    script = folder / "python"
    script.write_text(
        f'#!/bin/sh\n[ "$1" = -E ] && shift\nPYTHONPATH={path} exec {sys.executable} "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


def test_vllm_sleeps_beside_the_trainer_and_gets_each_update_with_its_adapters(tmp_path):
    stop = [chr(code) for code in range(32, 96)]
    settings = RL | {"vllm_python": python_with(tmp_path, STANDIN), "steps": 3, "lr": 0.05}
    settings |= {"temperature": 0.7, "stop": stop, "save": False}
    places = {
        "actor_generate": at(1, micro_batch=3, memory_percent=40),
        "actor_train": at(dp=2, zero=3, micro_batch=2),
    }
    env = {"CUDA_VISIBLE_DEVICES": "5,7", "MASTER_PORT": "1234"}
    job = {"batch": BATCH, "device": "h100", "dtype": "fp32", "lora_rank": 4, "env": env}
    ranks = run(tmp_path / "run", "rl", places, settings, **job)
    assert min(ranks.figures("grad_norm")) > 0
    assert max(ranks.figures("log_prob_gap")) < 1e-5

    said = [line.split(" ", 2)[1:] for line in ranks.output(1).splitlines() if "[vllm] " in line]
    done = [text for kind, text in said if kind == "do"]
    assert done == ["sleep", *["reload_weights", "reset_prefix_cache", "sleep"] * 3]
    (started,) = [json.loads(text) for kind, text in said if kind == "start"]
    wanted = {"gpu_memory_utilization": 0.4, "max_num_seqs": 3, "max_model_len": 9}
    assert started.items() >= (wanted | {"enable_sleep_mode": True}).items()
    assert started["env"]["CUDA_VISIBLE_DEVICES"] == "7"
    assert "MASTER_PORT" not in started["env"]
    assert not Path(started["model"]).exists()

    files = sorted(tmp_path.glob("run/checkpoints/samples/*"))
    texts = [each["response"] for file in files for each in json.loads(file.read_text())["samples"]]
    assert any(text[-1] in stop for text in texts)
    assert not any(character in stop for text in texts for character in text[:-1])


def test_a_run_fails_with_the_last_lines_of_vllm_and_resumes_with_either_rollout(tmp_path):
    settings = RL | {"steps": 3, "checkpoint_steps": 1, "save": False}
    places = {"actor_train": at(micro_batch=2), "actor_generate": at(1, micro_batch=4)}
    dying = settings | {"vllm_python": python_with(tmp_path, STANDIN)}
    # The evaluation's two batches and step 1 have the same weights, which are loaded once.
    dying |= {"eval_data": RL["prompts"], "eval_samples": 2, "eval_steps": 3}
    env = {"STANDIN_DIES_AT_LOAD": "3"}
    failed = run(tmp_path / "run", "rl", places, dying, batch=BATCH, env=env, status=1)
    assert max(failed.figures("log_prob_gap")) < 1e-5
    assert "do sleep" not in failed.output(1)
    quoted = failed.output(1).partition("error: vLLM exited with 1. Its last lines:")[2]
    assert "RuntimeError: the stand-in gives up" in quoted
    resumed = run(tmp_path / "run", "rl", places, settings | {"rollout": "generate"}, batch=BATCH)
    assert resumed.figures("step") == [3]


HOLDER = """
import os, sys, time
from meshwright.workloads.rollout.vllm_process import VllmProcess
process = VllmProcess(sys.executable, {"MARK": sys.argv[1]})
process.call("__repr__")
print("up", flush=True)
sys.stdin.readline()
print(process.call("__repr__"), flush=True)
time.sleep(300)
"""


def test_the_process_outlives_a_schedulers_signals_but_not_its_rank(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as rank:
        try:
            assert rank.stdout.readline() == "up\n"
            (pid,) = marked_processes(f"MARK={tmp_path}")
            for number in (signal.SIGTERM, signal.SIGUSR1):
                os.kill(pid, number)
            print(file=rank.stdin, flush=True)
            assert "VllmWorker" in rank.stdout.readline()
        finally:
            rank.kill()
    wait_until(lambda: not marked_processes(f"MARK={tmp_path}"), 10)


def test_a_killed_process_is_reported_with_its_signal(tmp_path):
    process = VllmProcess(sys.executable, {"MARK": str(tmp_path)})
    process.call("__repr__")
    os.kill(*marked_processes(f"MARK={tmp_path}"), signal.SIGKILL)
    with pytest.raises(MeshwrightError, match=r"vLLM was killed by signal 9\. It printed nothing"):
        process.call("__repr__")


@pytest.mark.parametrize(
    ("vendor", "masks", "wanted"),
    [
        (
            "nvidia",
            {"CUDA_VISIBLE_DEVICES": "7,6,GPU-a,GPU-b"},
            {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"},
        ),
        ("nvidia", {}, {"CUDA_VISIBLE_DEVICES": "2,3"}),
        ("amd", {"HIP_VISIBLE_DEVICES": "4,5,6,7"}, {"HIP_VISIBLE_DEVICES": "6,7"}),
    ],
)
def test_vllm_sees_only_its_replica_and_nothing_of_the_ranks_job(vendor, masks, wanted):
    job = {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "MASTER_ADDR": "n1"}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "PYTHONPATH": "/ours", "MINE": "kept"}
    job |= {"NCCL_SOCKET_IFNAME": "ib0", "VLLM_NO_USAGE_STATS": "0"}
    env = vllm_environment(job | masks, vendor, 2, 1, other_python=True)
    assert {name: value for name, value in env.items() if "VISIBLE" in name} == wanted
    own = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MINE": "kept"}
    assert env.items() >= (own | {"NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}).items()
    assert not env.keys() & {"MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE", "PYTHONPATH"}


def test_only_a_gap_past_rounding_ends_a_run():
    check_agreement({"log_prob_gap": 0.1}, 1.0)
    check_agreement({"log_prob_gap": 1.0}, 0.05)
    with pytest.raises(MeshwrightError, match="differ from the trainer's by 3 per token"):
        check_agreement({"log_prob_gap": 3.0}, 1.0)


def notes_of(folder, settings, own_environment=False, **job):
    plan = make_plan("rl", at(micro_batch=2), settings=settings, batch=BATCH, **job)
    role = Role("main", settings=settings, plan=plan, workdir=folder)
    return " ".join(find_engine("rl").command(replace(role, own_environment=own_environment)).notes)


@pytest.mark.parametrize(
    ("settings", "job", "message"),
    [
        ({"vllm_python": "./python"}, {}, "./python is no Python that has vLLM"),
        ({"vllm_python": "nowhere/python"}, {}, "settings.vllm_python"),
        ({"vllm_python": "x", "rollout": "generate"}, {}, "no effect without `rollout: vllm`"),
        ({"rollout": "sglang"}, {}, "'vllm' or 'generate'"),
        ({}, {"rollout": "generate"}, "rollout is vllm, but plan.rollout is generate"),
        ({}, {"kv_cache_dtype": "fp8", "device": "h100"}, "cannot apply kv_cache_dtype fp8"),
        ({"rollout": "generate"}, {"prefix_caching": False}, "cannot apply prefix_caching"),
        ({"stop": [""]}, {}, "stop is"),
    ],
)
def test_preflight_refuses(tmp_path, settings, job, message):
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(InputError, match=message):
        notes_of(tmp_path, RL | settings, **job)


def test_preflight_remarks_on_what_it_cannot_vouch_for(tmp_path):
    unseen = RL | {"vllm_python": "/in/the/image/python"}
    assert "own environment must bring it" in notes_of(tmp_path, unseen, own_environment=True)
    (tmp_path / "vllm-9.1.dist-info").mkdir()
    (tmp_path / "vllm-9.1.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.1\n")
    newer = RL | {"vllm_python": python_with(tmp_path, tmp_path)}
    assert "this is vLLM 9.1" in notes_of(tmp_path, newer)


def test_the_plan_prices_a_second_process_and_keeps_replicas_within_nodes():
    model = TINY | {"layers": 16, "hidden": 4096, "heads": 32, "kv_heads": 16, "ffn": 8192}
    plan = make_plan("rl", at(), model=model, settings=RL, batch=BATCH, device="h100")
    cluster, call = Cluster(find_device("h100"), 16, 8), plan.flow.call("actor_generate")
    space = find_engine("rl").space(plan.flow, cluster)
    layouts = Layouts.of([at(dp=16 // tp, tp=tp, memory_percent=50).layout for tp in (2, 16)])
    kept = [
        all(np.all(rule.holds(call, cluster, layouts.take([n]))) for rule in space.rules)
        for n in (0, 1)
    ]
    assert kept == [True, False]

    ours = estimate(call, cluster, layouts, framework=space.framework)
    in_process = estimate(call, cluster, layouts, framework="vllm")
    assert ours.static_bytes[0] == 1.5 * GIB
    assert ours.reserved_bytes[0] == pytest.approx(cluster.device.memory_bytes / 2)
    assert ours.time_s[0] > in_process.time_s[0]
    assert 8 * ours.host_bytes[0] == pytest.approx(2 * call.model.parameters, rel=0.02)

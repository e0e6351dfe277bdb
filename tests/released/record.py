"""Store what a user of a release would have kept, as the archive that test_stored.py opens.

    git worktree add ../release COMMIT
    python tests/released/record.py ../release/src tests/released/VERSION.tar.gz

The release's own code writes every file. `expected.json` holds what it then read back from them,
and the steps that it took when it resumed each run.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

# Runs hold absolute paths, and a sweep is named after its recipe's, so the place is fixed.
PROJECT = Path("/tmp/meshwright-released-project")
TINY_MODEL = "model: {layers: 1, hidden: 8, heads: 2, vocab: 256}\ncluster: {device: cpu}\n"
PLANS = {
    "ppo": "--model llama-3-8b --flow ppo --gpus 16",
    "megatron": "--model qwen3-8b --gpus 16 --engine megatron",
    "verl": "--model qwen3-8b --flow grpo --gpus 16 --engine verl",
}
RESUMED_RUNS = ("train", "sft", "grpo", "async-ppo", "evolve")
SUMS = [(a, b) for a in range(1, 5) for b in range(1, 5)]
FILES = {
    "text.txt": "".join(f"The sum of {a} and {b} is {a + b}.\n" for a, b in SUMS),
    "rows.jsonl": "".join(
        json.dumps({"prompt": f"{a}+{b}=", "response": str(a + b) * a}) + "\n" for a, b in SUMS
    ),
    "reward.py": "def reward(response_ids):\n    return sum(response_ids) / 1000\n",
    "steps.sh": r"""for step in $(seq 12); do
  echo "[meshwright] {\"step\": $step, \"step_s\": $1}"
done
""",
    "measured.csv": """\
model,device,gpus,seq_len,global_batch,micro_batch,tp,zero,recompute,step_s,reserved_gib
llama-3-8b,h100,8,4096,64,1,1,3,none,8.2,45
llama-3-8b,h100,16,4096,64,2,2,3,none,4.6,36
llama-3-8b,h100,16,8192,64,2,1,3,full,10.4,33
""",
    "train.yaml": TINY_MODEL
    + """\
batch: {global_batch: 4, seq_len: 16}
roles:
  job: {engine: train, gpus: 1, settings: {data: text.txt, steps: 2}}
""",
    "sft.yaml": TINY_MODEL
    + """\
flow: sft
batch: {global_batch: 4, seq_len: 16}
roles:
  job: {engine: train, gpus: 1, settings: {data: rows.jsonl, steps: 2}}
""",
    "grpo.yaml": TINY_MODEL
    + """\
flow: grpo
batch: {global_batch: 2, samples_per_prompt: 4, prompt_len: 8, response_len: 4}
roles:
  job: {engine: rl, gpus: 1, settings: {prompts: rows.jsonl, reward: reward.py:reward, steps: 2}}
""",
    # Its checkpoint has the shards of two ranks, a critic, and samples still to be learned from.
    "async-ppo.yaml": TINY_MODEL
    + """\
flow: async-ppo
batch: {global_batch: 4, prompt_len: 8, response_len: 4}
plan:
  pins:
    actor_train: {first_gpu: 0, gpus: 2, dp: 2, zero: 3}
    critic_train: {first_gpu: 0, gpus: 2, tp: 2}
roles:
  job:
    engine: rl
    gpus: 2
    settings: {prompts: rows.jsonl, reward: reward.py:reward, kl: 0.1, steps: 2}
""",
    "task/task.yaml": "description: Go.\nchoices: {x: [1, 2, 3, 4, 5, 6, 7, 8, 9]}\n",
    "task/initial_program.py": "# EVOLVE-BLOCK-START\nx = 1\n# EVOLVE-BLOCK-END\n",
    "task/evaluator.py": """\
import runpy

def evaluate(path):
    return {"combined_score": runpy.run_path(path)["x"]}
""",
    "evolve.yaml": TINY_MODEL
    + """\
batch: {prompt_len: 16, response_len: 1}
roles:
  job: {engine: evolve, gpus: 1, settings: {task: task, islands: 8, groups: 6, k: 2, steps: 2}}
""",
    "failed.yaml": """\
roles:
  job: {run: [sh, -c, "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1"]}
""",
    "sweep.yaml": """\
vars: {step_s: 1}
roles:
  job: {run: [sh, steps.sh, "${vars.step_s}"]}
sweep:
  grid: {vars.step_s: [1, 2]}
""",
}


@contextmanager
def empty_project():
    """Hold the project's folder, whose `.venv` is this Python's environment."""
    lock = os.open(PROJECT.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(PROJECT, ignore_errors=True)
        PROJECT.mkdir(mode=0o700)
        (PROJECT / ".venv").symlink_to(sys.prefix)
        yield PROJECT
    finally:
        shutil.rmtree(PROJECT, ignore_errors=True)
        os.close(lock)


def mw(line, status=0):
    done = subprocess.run(
        [PROJECT / ".venv/bin/python", "-m", "meshwright", *line.split()],
        cwd=PROJECT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, f"mw {line}\n{done.stdout}{done.stderr}"
    return done.stdout


def document(line, status=0):
    return json.loads(mw(f"{line} --json", status))


def run_named(name):
    (folder,) = (PROJECT / "runs").glob(f"{name}-*")
    return folder


def resumed_steps(name):
    """Resume a run for two more steps, and return their lines."""
    mw(f"resume {run_named(name)} roles.job.settings.steps=4")
    lines = (run_named(name) / "attempts/2/logs/job.0.log").read_text().splitlines()
    return [json.loads(line.partition(" ")[2]) for line in lines if line.startswith("[meshwright]")]


def _use_the_release():
    for name, text in FILES.items():
        (PROJECT / name).parent.mkdir(exist_ok=True)
        (PROJECT / name).write_text(text)
    for name in RESUMED_RUNS:
        mw(f"run {name}.yaml")
    mw("run failed.yaml", status=1)
    mw("sweep sweep.yaml")
    mw(f"gate {run_named('sweep-step_s1')} --save baseline.json")
    mw("calibrate measured.csv --out profile.json")
    for name, flags in PLANS.items():
        mw(f"plan {flags} --out {name}.json")


def _read_back():
    return {
        "reports": {name: document(f"report {run_named(name)}") for name in RESUMED_RUNS},
        "failed": document(f"report {run_named('failed')}")["failure"],
        "sweep": document("sweep sweep.yaml --status"),
        "resumed": {name: resumed_steps(name) for name in RESUMED_RUNS},
    }


def record(source, archive):
    os.environ["PYTHONPATH"] = str(source.absolute())
    with empty_project(), tarfile.open(archive, "w:gz") as packed:
        os.environ["MESHWRIGHT_CACHE"] = str(PROJECT / ".cache")
        _use_the_release()
        for path in sorted(PROJECT.iterdir()):
            if not path.name.startswith((".", "__")):
                packed.add(path, path.name)
        (PROJECT / "expected.json").write_text(json.dumps(_read_back(), indent=1))
        packed.add(PROJECT / "expected.json", "expected.json")


if __name__ == "__main__":
    record(Path(sys.argv[1]), Path(sys.argv[2]))

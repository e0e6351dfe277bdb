import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import meshwright

WITHOUT_A_PLACEMENT_SEARCH = [
    "--gpus 64",
    "--gpus 16 --engine megatron --flow sft",
    *(f"--gpus 16 --engine {engine}" for engine in ("verl", "slime", "nemo-rl", "areal")),
    *(f"--gpus 16 --engine trl --flow {flow}" for flow in ("dpo", "grpo")),
    *(f"--gpus 16 --engine {engine} --flow dpo" for engine in ("axolotl", "llamafactory")),
    *(f"--gpus 2 --engine rl --flow {flow}" for flow in ("ppo", "dpo", "remax", "async-grpo")),
    "--gpus 2 --engine rl --regime split",
    "--gpus 1 --engine rl",
    "--gpus 2 --engine evolve",
    "--gpus 1 --flow ppo",
]
SCRIPT = """accelerate launch --num_processes 8 -m trl.scripts.dpo \\
  --model_name_or_path Qwen/Qwen3-0.6B --per_device_train_batch_size 2 --max_length 1024
"""
PROGRAM = """
import json, sys
from meshwright.cli import main

for words in json.loads(sys.argv[1]):
    assert not main(["plan", *words], standalone_mode=False), words
    assert "numba" not in sys.modules, words
"""


def test_a_plan_without_a_placement_search_never_imports_numba(tmp_path):
    (tmp_path / "dpo.sh").write_text(SCRIPT)
    jobs = [["--model", "qwen3-0.6b", *flags.split()] for flags in WITHOUT_A_PLACEMENT_SEARCH]
    jobs += [["dpo.sh"], [str(Path(__file__).parents[2] / "examples" / "grpo.yaml")]]
    caches = dict.fromkeys(("NUMBA_CACHE_DIR", "MESHWRIGHT_CACHE"), str(tmp_path / "empty"))
    command = [sys.executable, "-c", PROGRAM, json.dumps(jobs)]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | caches, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_planning_needs_no_writable_home_and_mends_damaged_code(mw, tmp_path):
    # A file in a folder's place stops root from writing there too.
    package = tmp_path / "site" / "meshwright"
    source = Path(meshwright.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "plan" / "kernel" / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    env = dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "MESHWRIGHT_CACHE"), "")
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    env |= {"PYTHONPATH": str(package.parent)}

    def plan():
        done = mw("plan", "--model", "qwen3-0.6b", "--flow", "dpo", env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout, "Compiling" in done.stderr

    text, compiled = plan()
    files = list((tmp_path / "tmp").rglob("*.nb[ic]"))
    assert compiled and files
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert plan() == (text, True)
    assert plan() == (text, False)

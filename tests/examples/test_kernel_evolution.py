import json
import random
import re

import pytest
from beds.ray import require_ray
from evolve.fakes import PROGRAM, kind_of, usual_answer
from evolve.standin import stand_in
from examples.using import document, log, refusal, rehearsal, role, run, steps, stored
from recipe.writing import write

from meshwright.engines.evolve.blocks import block_texts
from meshwright.engines.evolve.tasks import load_task
from meshwright.workloads.advantages import pkpo

EIGHT = {"CUDA_VISIBLE_DEVICES": "10,11,12,13,14,15,16,17", "GEMINI_API_KEY": "canary-0123456789"}
EVALUATOR = """
import os, runpy
def evaluate(path):
    assert os.environ["CUDA_VISIBLE_DEVICES"] in ("16", "17")
    return {"combined_score": runpy.run_path(path)["value"]()}
"""
# As much of slime 0.3.1 as the recipe and its rollout function touch.
SLIME = {
    "scripts/models/qwen3-8B.sh": "MODEL_ARGS=(--swiglu --num-layers 36)",
    "tools/convert_hf_to_torch_dist.py": """
        import os, pathlib, sys
        seen = f"{sys.argv[1:4]} on {os.environ['CUDA_VISIBLE_DEVICES']}"
        pathlib.Path(sys.argv[-1], "converted").write_text(seen)
    """,
    "slime/utils/async_utils.py": "from asyncio import run",
    "slime/utils/types.py": """
        class Sample:
            def __init__(self, prompt):
                self.prompt, self.metadata = prompt, {}
    """,
    "slime/rollout/sglang_rollout.py": """
        import random
        class GenerateState:
            def __init__(self, args):
                self.tokenizer, self.sampling_params = self, {}
            def apply_chat_template(self, chat, tokenize, add_generation_prompt):
                return chat[0]["content"]
        async def generate(args, sample, sampling_params):
            sample.response = f"```python\\nx = {random.uniform(10, 20)}\\n```"
            return sample
    """,
    "train.py": """
        import argparse, importlib, json, pathlib, ray
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for name in ("rollout-batch-size", "n-samples-per-prompt", "num-rollout"):
            parser.add_argument(f"--{name}", type=int)
        for name in ("rollout-function-path", "ref-load"):
            parser.add_argument(f"--{name}")
        args, _ = parser.parse_known_args()
        @ray.remote(num_cpus=0)
        class RolloutManager:
            def generate(self, number):
                module, name = args.rollout_function_path.rsplit(".", 1)
                rollout = getattr(importlib.import_module(module), name)
                groups = rollout(args, number, None, evaluation=False)
                return [[(x.metadata["raw_reward"], x.reward) for x in xs] for xs in groups]
        ray.init()
        manager = RolloutManager.remote()
        rollouts = [ray.get(manager.generate.remote(n)) for n in range(args.num_rollout)]
        for n in range(args.num_rollout):
            print(f"perf {n}:", {"perf/step_time": 2.0})
        weights = pathlib.Path(args.ref_load, "converted").read_text()
        print("\\nresult", json.dumps([ray.cluster_resources()["GPU"], weights, rollouts]))
    """,
}


@pytest.fixture
def on_slime(home, tmp_path):
    """The overrides that lead the slime recipe to a stand-in, and to weights on this machine."""
    for name, text in SLIME.items():
        write(text, tmp_path / "slime" / name)
    write("{}", tmp_path / "weights/config.json")
    weights = {"hub": None, "path": str(tmp_path / "weights")}
    return [f"vars.slime={tmp_path}/slime", f"assets.weights={json.dumps(weights)}", "track=null"]


@pytest.mark.parametrize(
    ("recipe", "name", "train", "sample"),
    [
        ("kernel-evolution", "evolve", "train", "rollout"),
        ("kernel-evolution-slime", "slime", "actor_train", "actor_generate"),
    ],
)
def test_eight_gpus_are_split_two_four_two(home, recipe, name, train, sample):
    rehearsed = rehearsal(recipe)
    calls, (pool,) = rehearsed["plan"]["calls"], rehearsed["launch"]["pools"]
    assert [(calls[x]["first_gpu"], calls[x]["tp"]) for x in (train, sample)] == [(0, 2), (2, 4)]
    assert (role(rehearsed, name)["gpus"], pool["first_gpu"], pool["gpus"]) == (6, 6, 2)
    assert not [name for name in rehearsed["launch"]["env"] if name.endswith(("KEY", "ENTITY"))]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("roles.evolve.settings.islands=1", "islands"),
        ("roles.evolve.settings.islands=3", "k is 4"),
        ("vars.task=tri_mul", "no such task"),
        ("model=qwen3-8", "qwen3-8b"),
        ("plan.pins.train.tp=4", "tp"),
        ("plan.pins.rollout.tp=3", "tp"),
        ("plan.pins.rollout.first_gpu=4", "rollout"),
        ("pools.eval.gpus=3", "9"),
        ("roles.evolve.settings.backtrack_every=-1", "backtrack_every"),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(home, monkeypatch, words, said):
    for name, value in EIGHT.items():
        monkeypatch.setenv(name, value)
    assert said in refusal(f"run examples/kernel-evolution.yaml --dry-run {words}")


def test_a_missing_key_is_never_replaced_by_a_placeholder(home):
    line = "run examples/small/kernel-evolution.yaml secrets=GEMINI_API_KEY"
    assert "GEMINI_API_KEY is not set" in refusal(line)


@pytest.mark.slow
def test_the_small_one_evolves_trimul_with_an_implementer(home, local):
    code = block_texts(load_task("trimul").program)[0]

    def answer(text):
        if kind_of(text) in ("write", "repair"):
            return f"```python\n{code}# {len(server.requests)}\n```"
        return usual_answer(text, random.Random(len(text)))

    before = set((home / "examples").rglob("*"))
    with stand_in(answer=answer) as server:
        settings = {"steps": 1, "islands": 4, "sizes": {"max_n": 4, "max_dim": 8, "hidden": 8}}
        settings["implementer"] = {"url": server.url, "model": "m", "key_from": "GEMINI_API_KEY"}
        settings["evaluation"] = {"timings": 3, "timing_budget": 0.1}
        words = [f"roles.evolve.settings={json.dumps(settings)}", "vars.task=trimul"]
        words += ["model={layers: 2, hidden: 32, heads: 4, vocab: 256}", "batch.response_len=16"]
        key = {"GEMINI_API_KEY": EIGHT["GEMINI_API_KEY"]}
        run_dir, said = run(local, "small/kernel-evolution", *words, env=key)
    (step,) = steps(log(run_dir, "evolve.0") + log(run_dir, "evolve.1"))
    assert step["evaluations"] >= 2 and step["failed"] < 4 and "grad_norm" in step
    assert len(list(run_dir.glob("evolve/evolve/transcripts/*"))) == 4
    assert "canary" not in said and b"canary" not in stored(run_dir)
    assert set((home / "examples").rglob("*")) == before


@pytest.mark.slow
def test_slime_gets_six_gpus_converted_weights_and_pkpos_advantages(home, loopback, on_slime):
    require_ray()
    write(PROGRAM, "examples/task/initial_program.py")
    write(EVALUATOR, "examples/task/evaluator.py")
    words = [*on_slime, "-e", "EVOLVE={task: task, k: 2}", "roles.slime.settings.num_rollout=2"]
    words += ["batch={global_batch: 2, samples_per_prompt: 3}", f"caches={home}/caches"]
    run_dir, _ = run(loopback, "kernel-evolution-slime", *words, env=EIGHT)
    gpus, weights, rollouts = json.loads(
        re.search("^result (.*)", log(run_dir, "slime.0"), re.M)[1]
    )
    assert (gpus, weights) == (6, "['--swiglu', '--num-layers', '36'] on 10")
    assert [len(group) for groups in rollouts for group in groups] == [3] * 4
    for group in (group for groups in rollouts for group in groups):
        rewards, gains = zip(*group, strict=True)
        assert min(rewards) > 0 and gains == pytest.approx(pkpo(rewards, 2, "sloo_minus_one"))
    report = document("report")
    assert report["steps"] == 2 and report["searches"][0]["best"][-1] > 10


def test_a_failed_conversion_starts_nothing_and_is_never_reused(home, loopback, on_slime, tmp_path):
    half = "import pathlib, sys; pathlib.Path(sys.argv[-1], 'half').touch(); sys.exit('no space')"
    write(half, tmp_path / "slime/tools/convert_hf_to_torch_dist.py")
    for _ in range(2):
        words = [*on_slime, "checks=null", "caches=null"]
        run_dir, said = run(loopback, "kernel-evolution-slime", *words, env=EIGHT, status=1)
        assert "no space" in said and not list(run_dir.glob("attempts/1/logs/slime*"))


def test_slimes_group_must_suit_k_before_anything_is_staged(home, loopback, on_slime):
    words = [*on_slime, "assets.weights.path=missing", "batch.samples_per_prompt=2"]
    done = loopback.mw("run", "examples/kernel-evolution-slime.yaml", *words, cwd=home, env=EIGHT)
    assert done.returncode == 1 and "k is 4" in done.stderr and not (home / "runs").exists()

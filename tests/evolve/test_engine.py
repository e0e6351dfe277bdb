"""What the engine refuses before anything starts."""

import json
from pathlib import Path

import pytest
from evolve.kernels import PROBLEM

from meshwright.base.errors import MeshwrightError
from meshwright.compile.compiler import compile_recipe
from meshwright.recipe.load import load_recipe

TINY = {"layers": 2, "hidden": 32, "heads": 4, "vocab": 256}
API = {"url": "http://127.0.0.1:9/v1", "model": "m"}
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def compiled(tmp_path):
    def make(settings=(), gpus=1, **keys):
        (tmp_path / "problem.py").write_text(PROBLEM)
        role = {
            "engine": "evolve",
            "gpus": gpus,
            "settings": {"task": "problem.py", **dict(settings)},
        }
        recipe = {"model": TINY, "cluster": {"device": "cpu"}, "roles": {"work": role}, **keys}
        (tmp_path / "job.yaml").write_text(json.dumps(recipe, indent=1))
        return compile_recipe(load_recipe(tmp_path / "job.yaml"), rehearsal=True)

    return make


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({}, ["rollout", "train"]),
        ({"train": False, "lr": 1e-5}, ["rollout"]),
        ({"implementer": API}, ["rollout", "train"]),
        ({"implementer": "local"}, ["rollout", "implement", "train"]),
        ({"advisor": API, "implementer": "local"}, ["implement"]),
        ({"advisor": API}, None),
        ({"advisor": [API | {"weight": 0.8}, API]}, None),
        ({"implementer": [API, API]}, ["rollout", "train"]),
    ],
)
def test_the_defaults_start_and_only_local_models_are_planned(compiled, settings, calls):
    made = compiled(settings)
    assert (made.plan and list(made.plan.order)) == calls
    assert made.launch.roles[0].per == ("gpu" if calls else "job")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"islands": 1, "k": 4}, "there is only one island"),
        (
            {"islands": 3, "k": 4},
            "k is 4, but on a group of 3, PKPO's sloo_minus_one takes k from 2 to 3",
        ),
        ({"k": 4, "estimator": "sloo"}, "takes k from 1 to 3"),
        ({"advantage": "grpo", "k": 2}, "k has no effect"),
        ({"islands": 1, "train": False, "crossover": True}, "without a second island"),
        ({"backtrack": False, "backtrack_every": 5}, "backtrack_every has no effect"),
        ({"backtrack_every": -1}, "greater than or equal to 0"),
        ({"merge_freq": 1}, "unknown setting 'merge_freq'"),
        ({"task": ""}, "needs a `task`"),
        ({"task": "kernel_bench"}, "no such task"),
        ({"sizes": {"row": 1}}, "Did you mean 'rows'"),
        ({"target": 1}, "starts at a speedup of 1"),
        ({"task": "trimul", "evaluation": {"dtype": "fp16"}}, "no effect on a trimul task"),
        ({"evaluation": {"timeuot": 5}}, "Did you mean 'timeout'"),
        ({"pool": "eval"}, "there is no pool 'eval'"),
        ({"advisor": API, "train": True}, "only a local advisor"),
        ({"advisor": API, "lr": 1}, "lr has no effect"),
        ({"advisor": "gpt"}, "expected local, an endpoint or a list"),
        ({"advisor": []}, "no endpoint with a weight"),
        ({"advisor": [API, "gpt"]}, "expected an endpoint"),
        ({"advisor": [API | {"weight": -1}]}, "weight is -1"),
        ({"advisor": [{"name": "gpt"}]}, "Write 'model'"),
        ({"advisor": [API, API | {"api_key": "canary-1234"}]}, "key_from"),
        ({"implementer": {"url": API["url"]}}, "needs the name of a `model`"),
        ({"implementer": API | {"url": "localhost:8000"}}, "expected a URL"),
        ({"implementer": API | {"api_key": "canary-1234"}}, "key_from"),
        ({"implementer": API | {"url": "http://me:canary-1234@127.0.0.1"}}, "key_from"),
        ({"task": str(EXAMPLES / "matmul"), "implementer": API}, "without an implementer"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(compiled, settings, complaint):
    with pytest.raises(MeshwrightError) as error:
        compiled(settings)
    assert complaint in str(error.value) and "canary" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"gpus": 2, "plan": {"pins": {"train": {"tp": 4}}}}, "train"),
        ({"gpus": 4, "plan": {"pins": {"rollout": {"gpus": 4, "tp": 3}}}}, "rollout"),
        (
            {
                "pools": {"eval": {"gpus": 2}},
                "cluster": {"device": "h100", "nodes": 1, "gpus_per_node": 2},
            },
            "needs 3 devices",
        ),
        ({"pools": {"a": {}, "b": {}}}, "several pools"),
        ({"batch": {"samples_per_prompt": 2}}, "`groups` samples on each of `islands`"),
        ({"flow": "ppo"}, "its own flow"),
    ],
)
def test_a_split_that_cannot_work_is_refused(compiled, keys, complaint):
    with pytest.raises(MeshwrightError, match=complaint):
        compiled(**keys)


def test_eight_gpus_are_split_into_training_rollout_and_evaluation(compiled):
    pins = {
        "train": {"first_gpu": 0, "gpus": 2, "tp": 2},
        "rollout": {"first_gpu": 2, "gpus": 4, "tp": 4},
    }
    made = compiled(
        {"task": "trimul", "implementer": API, "islands": 8, "groups": 1, "k": 4},
        gpus=6,
        model="qwen3-8b",
        cluster={"device": "h200", "nodes": 1, "gpus_per_node": 8},
        plan={"pins": pins},
        pools={"eval": {"gpus": 2}},
    )
    spans = {name: call.span for name, call in made.plan.calls.items()}
    (pool,) = made.launch.pools
    assert spans == {"train": range(2), "rollout": range(2, 6)} and (pool.first_gpu, pool.gpus) == (
        6,
        2,
    )
    assert not any(role.ray for role in made.launch.roles)
    settings = next(text for path, text in made.files.items() if path.name == "settings.json")
    assert json.loads(settings)["pool"] == "eval"


def test_what_a_search_will_lack_is_said(compiled):
    notices = " ".join(compiled({"islands": 1, "train": False}).notices)
    assert "no crossover" in notices and "no pool" in notices


@pytest.mark.parametrize("train", ["true", "false"])
def test_the_example_compiles(train):
    overrides = [
        f"model={json.dumps(TINY)}",
        "cluster.device=cpu",
        f"roles.evolve.settings.train={train}",
    ]
    made = compile_recipe(load_recipe(EXAMPLES / "evolve.yaml", overrides), rehearsal=True)
    assert made.plan.calls["rollout"].span == range(1, 2) and ("train" in made.plan.calls) == (
        train == "true"
    )

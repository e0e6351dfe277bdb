"""The built-in engines as users meet them: through recipes."""

import json
from pathlib import Path

import pytest
from workloads.ranks import TINY, at, make_plan

from meshwright.base.errors import InputError
from meshwright.engines import Role, find_engine
from meshwright.engines.builtin.data_files import file_rows
from meshwright.engines.builtin.data_rows import RowReader
from meshwright.engines.builtin.rl import RLSettings
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.engines.builtin.train import TrainSettings
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.job import WrittenCall

ROOT = Path(__file__).parents[2]
TASK = Path(__file__).with_name("task.py")
RL = {"prompts": f"{TASK}:prompts", "reward": f"{TASK}:reward"}
BATCH = {"global_batch": 4, "prompt_len": 3, "response_len": 2}


def steps_of(done, role):
    assert done.returncode == 0, done.stderr
    log = Path(json.loads(done.stdout)["run_dir"], f"attempts/1/logs/{role}.0.log").read_text()
    return [json.loads(line[13:]) for line in log.splitlines() if line.startswith("[meshwright] ")]


def test_the_quickstart_learns_offline(mw):
    recipe = ROOT / "examples/quickstart.yaml"
    done = mw("run", recipe, "cluster.device=cpu", "--json", env={"HF_HUB_OFFLINE": "1"})
    losses = [step["loss"] for step in steps_of(done, "train")]
    assert len(losses) == 30
    assert losses[-1] < losses[0] - 2


def test_a_planned_rl_recipe_runs_with_its_reward_under_a_lease(mw, tmp_path):
    (tmp_path / "leased.py").write_text(
        "import os\ndef reward():\n    return len(os.environ['MESHWRIGHT_LEASED'].split(','))\n"
    )
    settings = RL | {"reward": "leased.py:reward", "reward_pool": "eval", "steps": 2, "kl": 0.1}
    recipe = {
        "model": TINY,
        "cluster": {"device": "cpu"},
        "flow": "ppo",
        "batch": BATCH,
        "roles": {"rl": {"engine": "rl", "gpus": 2, "settings": settings}},
        "pools": {"eval": {"gpus": 1}},
    }
    (tmp_path / "ppo.yaml").write_text(json.dumps(recipe))
    steps = steps_of(mw("run", "ppo.yaml", "--json"), "rl")
    assert [step["reward"] for step in steps] == [1, 1]
    assert len(steps[-1]["calls"]) == 5


def test_a_k_too_large_for_the_group_fails_before_any_download(mw, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 64}
    config |= {"num_attention_heads": 4, "intermediate_size": 48}
    (tmp_path / "config.json").write_text(json.dumps(config))
    changes = [f"model={tmp_path}", "roles.rl.settings.advantage=pkpo", "roles.rl.settings.k=9"]
    done = mw("run", ROOT / "examples/grpo.yaml", "cluster.device=cpu", *changes)
    assert done.returncode == 2
    assert "k is 9, but on a group of 8, PKPO's sloo_minus_one takes k from 2 to 8" in done.stderr
    assert not (tmp_path / "runs").exists()


def compile_role(folder, engine, settings, **plan):
    plan = {"batch": BATCH} | plan
    made = make_plan(engine, at(micro_batch=2), settings=settings, **plan)
    return find_engine(engine).command(Role("main", settings=settings, plan=made, workdir=folder))


GENERATE = WrittenCall("write", "generate", reads=("prompts",), writes=("samples",))
TRAIN = WrittenCall("learn", "train", reads=("samples",))
REFERENCE = WrittenCall("judge", "inference", "reference", ("samples",), writes=("scores",))
OTHER = resolve_model(TINY | {"vocab": 64})


@pytest.mark.parametrize(
    ("engine", "settings", "plan", "message"),
    [
        ("train", {"step": 3}, {}, "Did you mean 'steps'"),
        ("train", {"lr": "fast"}, {}, "lr is 'fast'"),
        ("train", {"memory_cap": "lots"}, {}, "a size such as 200MiB"),
        ("train", {"data": "absent.txt"}, {}, "absent.txt: no such file"),
        ("train", {}, {"flow": "grpo"}, "use the rl engine"),
        ("train", {}, {"dtype": "fp16"}, "cannot compute in fp16"),
        ("train", {}, {"lora_rank": 8, "qlora": True}, "cannot apply qlora"),
        ("train", {}, {"model": TINY | {"family": "gpt2", "positions": 4}}, "has 4 positions"),
        ("train", {}, {"model": {"base": "vit-1m"}}, "has 197 tokens, not 5"),
        ("rl", RL, {"flow": "train"}, "see the train engine"),
        ("rl", {"reward": RL["reward"]}, {}, "needs `prompts`"),
        ("rl", RL | {"reward": f"{TASK}:rewrad"}, {}, "Did you mean 'reward'"),
        ("rl", RL | {"reward": "task.py"}, {}, "names no function"),
        ("rl", RL | {"k": 4}, {}, "k has no effect without"),
        ("rl", RL | {"gamma": 0.9}, {}, "gamma has no effect without"),
        ("rl", RL | {"advantage": "pkpo", "k": 8, "estimator": "sloo"}, {}, "k from 1 to 7"),
        ("rl", RL | {"advantage": "mix", "k": 1}, {}, "k from 2 to 8"),
        ("rl", RL, {"batch": BATCH | {"samples_per_prompt": 1}}, "there is only one"),
        ("rl", RL, {"models": {"reward": OTHER}}, "both a function and a model"),
        ("rl", RL, {"models": {"reference": OTHER}}, "no KL term"),
        ("rl", RL | {"kl": 0.1}, {"without": ("reference",)}, "kl needs a reference"),
        ("rl", RL | {"kl": 0.1}, {"models": {"reference": OTHER}}, "has 64 tokens, fewer"),
        ("rl", {"prompts": RL["prompts"]}, {"without": ("reward",)}, "nothing gives a reward"),
        ("rl", RL, {"flow": (GENERATE, TRAIN, REFERENCE)}, "learn must read what judge writes"),
    ],
)
def test_what_cannot_work_is_refused_at_preflight(engine, settings, plan, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compile_role(tmp_path, engine, settings, **plan)


def test_a_written_flow_of_a_known_shape_is_accepted(tmp_path):
    batch = BATCH | {"samples_per_prompt": 2}
    command = compile_role(tmp_path, "rl", RL, flow=(GENERATE, TRAIN), batch=batch)
    assert json.loads(command.files["plan.json"])["order"] == ["write", "learn"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "b"},', "not valid JSON"),
        ('{"question": "b"}', "no 'prompt'\n  It has question"),
        ('{"prompt": ""}', "the prompt is empty"),
        ('{"prompt": null}', "prompt is None"),
        ('{"prompt": [{"role": "user"}]}', "messages with role and content"),
        ('{"prompt": "\\ud83d"}', "half of a surrogate pair"),
        ('"b"', "expected an object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_its_line(line, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(InputError, match=message) as refusal:
        compile_role(tmp_path, "rl", RL | {"prompts": "rows.jsonl"})
    assert (refusal.value.file, refusal.value.line) == (tmp_path / "rows.jsonl", 3)


def test_rows_as_people_save_them(tmp_path):
    ask, answer = {"role": "user", "content": "a\u2028b"}, {"role": "assistant", "content": "c"}
    rows = [{"messages": [ask, answer]}, {"prompt": [ask], "completion": [answer]}]
    lines = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "rows.jsonl").write_bytes(f"\ufeff{lines}\r\n\r\n".encode())
    read = list(file_rows(tmp_path / "rows.jsonl", RowReader("sft")))
    assert [(row["prompt"], row["response"]) for row in read] == [([ask], [answer])] * 2
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    assert list(file_rows(tmp_path / "rows.json", RowReader("sft"))) == read


def test_the_learning_rate_warms_up_and_decays():
    def shares(schedule):
        return list(
            map(CommonSettings(steps=6, warmup_steps=2, schedule=schedule).lr_share, range(1, 7))
        )

    assert shares("constant") == [0.5, 1, 1, 1, 1, 1]
    assert shares("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares("cosine") == pytest.approx([0.5, 1, 1, 0.854, 0.5, 0.146], abs=1e-3)


def test_the_docs_name_every_setting():
    training, rl = ((ROOT / f"docs/{name}.md").read_text() for name in ("training", "rl"))
    assert [key for key in TrainSettings.model_fields if f"`{key}`" not in training] == []
    assert [key for key in RLSettings.model_fields if f"`{key}`" not in training + rl] == []

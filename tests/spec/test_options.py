import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import meshwright
from meshwright.base.errors import InputError
from meshwright.cli import main
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import options_of
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.options import JobOptions

RECIPE = """\
model: llama-3-8b
cluster: {backend: slurm, device: h100, gpus_per_node: 8, walltime: 1h}
roles: {t: {run: ['true'], layout: {tp: 1}}}
"""
NUMBERS = [
    pytest.param(section, option, id=option.name)
    for section, owner in (("plan", JobOptions), ("batch", Batch))
    for option in options_of(owner)
    if option.value_type in (int, float)
]


def job(**options):
    return Job(resolve_model("llama-3-8b"), Cluster(find_device("h100"), 8, 8), **options)


def replace_once(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def test_a_declaration_and_a_formula_make_a_whole_option(mw, tmp_path, monkeypatch):
    package = tmp_path / "site" / "meshwright"
    shutil.copytree(Path(meshwright.__file__).parent, package)
    declaration = 'speed: Literal["usual", "half"] = option("usual", "How fast.", kinds=["train"])'
    replace_once(
        package / "spec/options.py", "    lora_rank:", f"    {declaration}\n    lora_rank:"
    )
    formula = 'pick(work.speed == "half", 2, 1) * work.minibatches'
    replace_once(package / "cost/training.py", "work.minibatches", formula)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    (tmp_path / "job.yaml").write_text(RECIPE)
    (tmp_path / "runs.csv").write_text("model,gpus,speed\nllama-3-8b,8,\nllama-3-8b,8,half\n")

    def document(*args):
        return json.loads(mw(*args, "--json").stdout)

    usual, half = document("estimate", "--runs", "runs.csv")["runs"]
    assert half["step_s"] == pytest.approx(2 * usual["step_s"], rel=1e-4)
    by_flag = document("plan", "job.yaml", "--speed", "half", "--out", "plan.json")
    assert by_flag["flow"]["calls"][0]["speed"] == "half"
    assert by_flag == document("plan", "job.yaml", "plan.speed=half")
    del by_flag["current"], by_flag["changes"]
    assert by_flag == document("plan", "--load", "plan.json")
    assert "How fast." in mw("plan", "--help").stdout
    page = subprocess.check_output([sys.executable, "-m", "meshwright.recipe.reference"], text=True)
    assert "| `speed` | `usual`, `half` | `usual` | How fast. |" in page


@pytest.mark.parametrize(("section", "option"), NUMBERS)
def test_flag_recipe_and_python_refuse_the_same_values(section, option, tmp_path):
    recipe = tmp_path / "job.yaml"
    recipe.write_text(RECIPE)
    for value in (option.least - 1, option.below or option.most + 1):
        flags = (f"{flag}={value}" for flag in option.flag_names)
        for argument in (f"{section}.{option.name}={value}", *flags):
            done = CliRunner().invoke(main, ["plan", str(recipe), argument])
            assert done.exit_code == 2 and f"{option.name} is " in done.output
        given = {option.name: value}
        with pytest.raises(InputError, match=f"{option.name} is {value}"):
            build_flow(job(**given) if section == "plan" else job(batch=Batch(**given)))


def test_an_option_reaches_only_the_calls_that_it_applies_to():
    flow = build_flow(job(flow="grpo", lora_rank=8, offload=True, batch=Batch(minibatches=2)))
    assert {c.name: (c.lora_rank, c.offload, c.minibatches) for c in flow.calls} == {
        "actor_generate": (8, False, 1),
        "reward_score": (0, True, 1),
        "reference_score": (0, True, 1),
        "actor_train": (8, False, 2),
    }


def test_a_calls_own_pin_wins_and_a_common_one_binds_where_it_applies():
    pins = {"*": Pin(tp=2, cp=2, zero=1), "actor_train": Pin(tp=4)}
    asked = job(flow="grpo", recompute="full", pins=pins)
    assert [asked.pin(call) for call in build_flow(asked).calls] == [
        Pin(tp=2),
        Pin(tp=2, cp=2),
        Pin(tp=2, cp=2),
        Pin(tp=4, cp=2, zero=1, recompute="full"),
    ]


def test_a_fault_is_placed_at_its_key_whatever_its_message_mentions(tmp_path):
    recipe = tmp_path / "job.yaml"
    recipe.write_text(RECIPE + "batch: {seq_len: 128}\nmodels: {seq_len: llama-3-8b}\n")
    done = CliRunner().invoke(main, ["run", str(recipe), "--dry-run"])
    assert "job.yaml:5: no call uses the model 'seq_len'" in done.output

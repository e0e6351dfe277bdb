"""`mw explain`, `mw init`, and the documents made from the schema."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from recipe.writing import ROLE, load, refusal, scratch, write  # noqa: F401
from ruamel.yaml import YAML

from meshwright.recipe.explain import explain
from meshwright.recipe.layers import SITES
from meshwright.recipe.reference import json_schema, reference_page

ROOT = Path(__file__).parents[2]


def test_explain_shows_each_layer(mw):
    write("env:\n  LEVEL: base", "base.yaml")
    write("extends: base.yaml\nvars: {n: 1}\nenv:\n  LEVEL: own${vars.n}\n" + ROLE)
    assert mw("explain", "job.yaml", "env.LEVEL").stdout.splitlines() == [
        "env.LEVEL = own1  # job.yaml:4",
        "    written as own${vars.n}",
        "    overrides base  # base.yaml:2",
    ]
    values = json.loads(mw("explain", "job.yaml", "--json", "-e", "LEVEL=typed").stdout)["values"]
    (level,) = (value for value in values if value["key"] == "env.LEVEL")
    assert (level["value"], level["file"]) == ("typed", "command line")
    assert [(x["file"], x["line"]) for x in level["overrode"]] == [
        ("job.yaml", 4),
        ("base.yaml", 2),
    ]


def test_explain_knows_defaults_and_near_misses():
    resolved = load(ROLE)
    assert explain(resolved, "cluster.backend")[0].text() == "cluster.backend = local  # default"
    assert "roles.work.engine" in [item.key for item in explain(resolved, "roles.work")]
    assert "Did you mean 'roles.work'?" in refusal(explain, resolved, "roles.wrok.gpus")
    assert "Did you mean 'cluster.nodes'?" in refusal(explain, resolved, "cluster.node")


def test_explained_environment_is_the_ranks_own(mw):
    write("export VENDOR=1; export PATH=/vendor:$PATH", "set_env.sh")
    write("""
        source: set_env.sh
        env: {PATH: "/mine:${env:PATH}", A_TOKEN: canary-one}
        roles:
          other: {run: ['true']}
          work: {run: [env], env: {LR: 1e-4}}
    """)
    env = {"TRITON_CACHE_DIR": "/scratch/1", "LD_PRELOAD": "libm.so.6", "B_KEY": "canary-two"}
    done = mw("explain", "job.yaml", "--env", "--role", "work", env=env)
    lines = done.stdout.splitlines()
    names = [line.partition("=")[0] for line in lines]
    assert names == sorted(names)
    assert {
        "TRITON_CACHE_DIR=/scratch/1  # inherited",
        "VENDOR=1  # a sourced script",
        "LR=1e-4  # job.yaml:5",
        "RANK=0  # meshwright",
        "A_TOKEN=[redacted]  # job.yaml:2",
        "B_KEY=[redacted]  # inherited",
    } <= set(lines)
    assert "LD_PRELOAD" not in names
    ran = mw("run", "job.yaml", env=env)
    assert "LD_PRELOAD=libm.so.6 is dropped" in ran.stderr
    real = dict(re.findall(r"^\[work.0\] (\w+)=(.*)$", ran.stdout, re.MULTILINE))
    assert real["PATH"].startswith("/mine:/vendor:")
    assert f"PATH={real['PATH']}  # job.yaml:2" in lines or " " in real["PATH"]
    assert set(real) <= set(names)


def test_the_first_recipe_runs_and_is_never_overwritten(mw):
    assert mw("init").returncode == 0
    assert (
        "rank 1 of 2, learning rate 1e-4" in mw("run", "recipe.yaml", "roles.train.gpus=2").stdout
    )
    before = Path("recipe.yaml").read_text()
    again = mw("init", "--", "false")
    assert (again.returncode, Path("recipe.yaml").read_text()) == (2, before)
    mw("init", "echo.yaml", "--", "echo", "${x}", "a: b")
    assert mw("run", "echo.yaml").stdout == "[train.0] ${x} a: b\n"
    schema = json.loads(Path("recipe.schema.json").read_text())
    jsonschema.validate(YAML(typ="safe").load(before), schema)


def test_the_schema_takes_our_files_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.check_schema(validator.schema)
    for path in [
        *SITES.glob("*.yaml"),
        *ROOT.glob("examples/*.yaml"),
        *ROOT.glob("examples/small/*.yaml"),
    ]:
        validator.validate(YAML(typ="safe").load(path))
    good = {"gpus": "${vars.n}", "run": ["a", 1.5], "after": "b", "stall": "10m", "env": {"A": 1}}
    validator.validate({"roles": {"a": good, "b": None}})
    for bad in ({"gpu": 1}, {"per": "core"}, {"gpus": "many"}):
        assert not validator.is_valid({"roles": {"a": bad}})


def test_the_reference_is_current_and_describes_every_key():
    page = reference_page()
    assert not re.findall(r"^.*\|  \|$", page, re.MULTILINE)
    assert (ROOT / "docs/recipe-reference.md").read_text() == page, (
        "run: python -m meshwright.recipe.reference > docs/recipe-reference.md"
    )


@pytest.mark.parametrize("page", ["recipes.md", "assets.md"])
def test_the_manuals_examples_are_recipes(page):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    write("", "base.yaml")
    assert blocks
    for block in blocks:
        assert load(block).recipe.model_fields_set > {"name"}


def test_text_that_the_locale_cannot_pass_on_is_refused_with_the_remedy(mw):
    write({"roles": {"work": {"run": ["echo", "✓"]}}})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = mw("run", "job.yaml", env=ascii_only)
    assert (done.returncode, "LC_ALL=C.UTF-8" in done.stderr) == (2, True)

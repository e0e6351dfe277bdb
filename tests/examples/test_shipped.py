"""Every shipped recipe, and every command in their comments, without starting a job."""

import re
from pathlib import Path

import pytest
from examples.using import call, document

ROOT = Path(__file__).parents[2]
RECIPES = sorted(
    str(path.relative_to(ROOT))
    for folder in ("examples", "examples/small")
    for path in (ROOT / folder).glob("*.yaml")
)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_dry_runs_and_plans_offline_and_writes_nothing(home, recipe):
    before = set(home.rglob("*"))
    rehearsed = document(f"run {recipe} --dry-run")
    assert rehearsed["launch"]["roles"] and "\\u0000the " not in str(rehearsed)
    assert document(f"plan {recipe}")["calls"] == rehearsed["plan"]["calls"]
    assert set(home.rglob("*")) == before


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_commands_in_its_comments_are_right(home, recipe):
    (home / "baseline.json").write_text("{}")
    lines = re.findall(r"^#   mw ((?:run|plan|fit) [^#&\n]*)", (home / recipe).read_text(), re.M)
    assert lines
    for line in lines:
        if "/src/KernelBench" not in line:
            command, _, rest = line.partition(" ")
            rehearse = "" if command == "plan" or "--predict" in rest else "--dry-run"
            status, _, err = call(f"{command} {rehearse} {rest}")
            assert status == 0, (line, err)


def test_the_manual_lists_every_recipe():
    page = (ROOT / "docs/examples.md").read_text()
    assert [recipe for recipe in RECIPES if f"(../{recipe})" not in page] == []


def test_a_plan_reads_an_engines_own_file_from_beside_the_recipe(home):
    (home / "examples/own.json").write_text('{"gradient_clipping": 0.25}')
    words = "roles.train.engine=deepspeed roles.train.settings.config=own.json"
    assert '"gradient_clipping": 0.25' in call(f"plan examples/vit-frontier.yaml {words}")[1]

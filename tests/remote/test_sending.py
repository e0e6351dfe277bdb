"""What is decided on the user's machine, before any connection."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from meshwright.base.errors import InputError
from meshwright.base.rundir import RunDir
from meshwright.recipe.load import load_recipe
from meshwright.remote.dependencies import requirements, unmet
from meshwright.remote.recipes import packed, unpacked, variables_to_send
from meshwright.runs.start import prepare_run

VERSIONS = st.lists(st.integers(0, 12), min_size=1, max_size=3).map(
    lambda parts: ".".join(map(str, parts))
)


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "site.yaml").write_text("cluster: {ssh: me@login, backend: slurm, nodes: 3}")
    (tmp_path / "job.yaml").write_text(
        "site: site.yaml\nsecrets: [PLAIN]\n"
        "roles: {work: {run: [echo, '${env:RATE}', '${env:HOME}', 1.10]}}"
    )
    return tmp_path / "job.yaml"


@given(VERSIONS, VERSIONS, VERSIONS)
def test_requirements_are_judged_as_pip_would(low, high, version):
    bounds = f">={low},<{high}"
    assert (not unmet([f"a.b{bounds}"], {"A_B": version})) == (version in SpecifierSet(bounds))


def test_our_requirements_use_only_the_bounds_that_are_understood():
    specifiers = [SpecifierSet(need[need.index(">") :]) for need in requirements()]
    assert {each.operator for group in specifiers for each in group} <= {">=", "<"}


def test_a_recipe_reads_the_same_on_the_far_side_without_its_files(recipe, monkeypatch):
    for name in ("RATE", "PLAIN", "OTHER_TOKEN"):
        monkeypatch.setenv(name, "1")
    here = load_recipe(recipe, ["cluster.account=lab"], env={"RATE": "2"}, args=["a b"])
    assert variables_to_send(here) == {"RATE": "2", "PLAIN": "1"}
    there = unpacked(json.loads(json.dumps(packed(here.source, recipe.parent, "/far")))).resolve()
    assert there.recipe.roles["work"].run == ("echo", "2", os.environ["HOME"], "1.10")
    cluster = there.recipe.cluster
    assert (cluster.ssh, cluster.nodes, cluster.account) == ("", 3, "lab")
    assert there.origin("roles") == (Path(f"/far{recipe}"), 3)
    assert there.source.args == ("a b",)


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a b", "login -p 22", "a;b"])
def test_a_host_is_never_an_option(recipe, host):
    with pytest.raises(InputError, match="expected HOST or USER@HOST"):
        load_recipe(recipe, [f"cluster.ssh={host}"], env={"RATE": "2"})


def test_a_remote_recipe_is_never_prepared_here(recipe, tmp_path):
    with pytest.raises(InputError, match="prepared on that host"):
        prepare_run(load_recipe(recipe, env={"RATE": "2"}), RunDir(tmp_path / "run"))

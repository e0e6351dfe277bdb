"""`from meshwright import ...` gives what the manual shows, and imports no more than it must."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from test_released_names import DOCUMENTED

import meshwright
from meshwright.views.api_reference import api_page

NEED_TORCH = {"generate", "step_advantages", "update_policy"}


def modules_after(statement):
    probe = f"import sys; before = set(sys.modules); {statement}; print(*set(sys.modules) - before)"
    return set(subprocess.check_output([sys.executable, "-c", probe], text=True).split())


def test_importing_the_package_imports_nothing_else():
    assert modules_after("from meshwright import __version__") == {"meshwright"}


def test_a_name_imports_only_its_own_module():
    assert not {"numpy", "pydantic", "click"} & modules_after("from meshwright import lease")


def test_a_star_import_needs_no_torch():
    assert "torch" not in modules_after("from meshwright import *; plan_job, run_recipe, grpo")


@pytest.mark.parametrize("path", DOCUMENTED)
def test_released_names_are_the_same_objects_at_the_top(path):
    module = importlib.import_module(f"meshwright.{path}")
    for name in DOCUMENTED[path].split():
        assert getattr(meshwright, name) is getattr(module, name)


def test_names_are_listed_once_and_hide_no_subpackage():
    package = Path(meshwright.__file__).parent
    stub = ast.parse((package / "__init__.pyi").read_text())
    aliases = [node for node in ast.walk(stub) if isinstance(node, ast.alias)]
    names = [alias.name for alias in aliases]
    assert all(alias.asname == alias.name for alias in aliases)
    assert len(names) == len(set(names))
    assert not set(names) & {path.stem for path in package.iterdir()}
    assert set(names) - set(meshwright.__all__) == NEED_TORCH
    assert set(meshwright.__all__) <= set(dir(meshwright))


def test_the_api_page_is_current_and_lists_every_name():
    page = (Path(__file__).parent.parent / "docs" / "python-api.md").read_text()
    assert page == api_page(), "run: python -m meshwright.views.api_reference > docs/python-api.md"
    listed = re.findall(r"^- \*\*`(\w+)`", page, re.MULTILINE)
    assert sorted(listed) == sorted({*meshwright.__all__, *NEED_TORCH})


def test_the_api_pages_example_runs(capsys):
    exec(api_page().partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out.split()[1] == "fits"


def test_an_unknown_name_is_an_import_error():
    with pytest.raises(ImportError, match="plan_jbo"):
        from meshwright import plan_jbo  # noqa: F401

"""The manual's commands work. Outside the guides, those fenced as `sh` are only parsed."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from measure.sample_logs import megatron_log

from meshwright.cli import COMMANDS, main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = [page for page in PAGES if page.name.startswith("guide-")]
USERS_LOG = """\
------------ arguments ------------
  bf16 ............................ True
  global_batch_size ............... 256
  hidden_size ..................... 4096
  micro_batch_size ................ 1
  num_attention_heads ............. 32
  num_layers ...................... 32
  seq_length ...................... 4096
  tensor_model_parallel_size ...... 8
  vocab_size ...................... 32000
  world_size ...................... 16
------------ end of arguments ------------
""" + megatron_log([14000] * 12, batch=256)


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [body for language, body in fenced if language in languages]


def pages_with(*languages):
    pages = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_blocks(bed, folder, scripts):
    """Run a page's commands in a folder that has the examples, and return what they printed."""
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("runs"))
    done = bed.run("bash", "-euxo", "pipefail", "-c", "\n".join(scripts), cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def assert_quoted_output_is_real(page, printed):
    def lines(text):
        without_folders = re.sub(r"\(/\S*/", "(", text)
        return [" ".join(line.split()) for line in without_folders.splitlines()]

    quoted = lines("".join(blocks(page, "")))
    assert quoted and [line for line in quoted if line not in lines(printed)] == []


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "bash") and page not in GUIDES],
    ids=lambda page: page.name,
)
def test_commands_run(page, local, tmp_path):
    printed = run_blocks(local, tmp_path, blocks(page, "bash"))
    if page.name == "README.md":
        assert_quoted_output_is_real(page, printed)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_runs_from_end_to_end(page, request, tmp_path):
    bed = request.getfixturevalue("slurm" if page.name == "guide-cluster.md" else "local")
    (tmp_path / "slurm-1234.out").write_text(USERS_LOG)
    assert_quoted_output_is_real(page, run_blocks(bed, tmp_path, blocks(page, "bash", "sh")))


@pages_with("sh")
def test_other_commands_have_only_flags_that_exist(page):
    for line in "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["mw"]:
            context = click.Context(main)
            command = main.get_command(context, words[1])
            if isinstance(command, click.Group) and words[2:]:
                command = command.get_command(context, words[2]) or command
            flags = {
                flag for p in command.get_params(context) for flag in p.opts + p.secondary_opts
            }
            own = words[: words.index("--")] if "--" in words else words
            assert {word.split("=")[0] for word in own if re.match("--?[a-z]", word)} <= flags, line


@pages_with("python")
def test_python_examples_import_what_exists(page):
    for block in blocks(page, "python"):
        for node in ast.parse(block).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("meshwright"):
                module = __import__(node.module, fromlist=["*"])
                assert all(hasattr(module, alias.name) for alias in node.names), ast.unparse(node)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_page_and_command_can_be_found():
    readme, manual = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in COMMANDS if f"mw {name}" not in manual] == []

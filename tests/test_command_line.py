import json
import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import meshwright
from meshwright.cli import COMMANDS, main


def test_version(mw):
    assert mw("--version").stdout.split()[-1] == meshwright.__version__


def test_help_imports_no_command():
    probe = (
        "import sys; from meshwright.cli import main\n"
        "try: main(['--help'])\n"
        "finally: print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert set(COMMANDS) <= set(words)
    assert not {"numpy", "pydantic", "meshwright.cli.plan"} & set(words)


def test_an_unknown_command_names_the_nearest(mw):
    done = mw("paln")
    assert (done.returncode, "Did you mean 'plan'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("mw es", "estimate"), ("mw plan --tim", "--time-limit"), ("mw plan --flow rem", "remax")],
)
def test_bash_completes(mw, typed, offered):
    script = mw("completion", "bash").stdout + (
        f"COMP_WORDS=({typed}); COMP_CWORD={typed.count(' ')}\n"
        '_mw_completion "$0"; echo "${COMPREPLY[@]}"'
    )
    program = sys.executable.rpartition("/")[0] + "/mw"
    assert subprocess.check_output(["bash", "-c", script, program], text=True).split() == [offered]


def test_doctor_says_what_is_there_and_what_is_not(mw, tmp_path):
    for program in ("qsub", "qstat", "qdel", "sbatch"):
        (tmp_path / program).touch(0o755)
    env = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "4,5", "MESHWRIGHT_CACHE": "qsub/cache"}
    facts = {f["subject"]: f for f in json.loads(mw("doctor", "--json", env=env).stdout)["facts"]}
    assert facts["PBS"]["present"] and facts["accelerators"]["present"]
    assert not facts["Slurm"]["present"] and "srun" in facts["Slurm"]["detail"]
    assert not facts["cache"]["present"]


@pytest.mark.parametrize(
    "args", ["status none", "report none.log", "plan --model none", "run none"]
)
def test_json_is_one_document_after_an_error_too(mw, args):
    done = mw(*args.split(), "--json")
    assert done.returncode == 2
    assert "none" in json.dumps(json.loads(done.stdout))


def command_at(words):
    """Return the command that the first words name, and the words after those."""
    command = main
    while words and isinstance(command, click.Group) and not words[0].startswith("-"):
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
    return command, words


PAGES = [
    f"{name} {inner}".strip()
    for name in COMMANDS
    for inner in ("", *getattr(command_at([name])[0], "commands", ()))
]


@pytest.mark.parametrize("page", PAGES)
def test_help_gives_every_option_a_meaning_and_no_bounds(page):
    text = CliRunner().invoke(main, [*page.split(), "--help"], catch_exceptions=False).stdout
    assert not re.search(r"<=|x>=|RANGE|PARSE_", text)
    for option in command_at(page.split())[0].params:
        if isinstance(option, click.Option):
            assert len(option.help.split()) > 2 and option.help.endswith("."), option.name
            assert "".join(option.help.split()) in "".join(text.split())
            if not option.is_flag and isinstance(option.default, int | float | str):
                assert "By default" in option.help, option.name


@pytest.mark.parametrize("page", ["", *PAGES])
def test_help_has_examples_whose_flags_exist(page):
    examples = command_at(page.split())[0].examples
    assert examples
    for example in (each for each in examples if each.startswith("mw ")):
        command, words = command_at(shlex.split(example.partition(" -- ")[0])[1:])
        command.make_parser(click.Context(command)).parse_args(words)


def test_help_states_the_defaults_of_declared_options():
    text = " ".join(CliRunner().invoke(main, ["plan", "--help"]).stdout.split())
    assert "chunked prefill. By default 8192." in text
    assert "--[no-]qlora With --lora-rank, store" in text and "(NF4). By default off." in text

"""Using the shipped recipes as their comments say."""

import json
import shlex
from pathlib import Path

from click.testing import CliRunner

from meshwright.cli import main


def call(line):
    """Run a command that starts no job, in this process."""
    done = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    return done.exit_code, done.stdout, done.stderr


def document(line):
    command, _, rest = line.partition(" ")
    status, out, err = call(f"{command} --json {rest}")
    assert status == 0, err
    return json.loads(out)


def rehearsal(recipe, rest=""):
    return document(f"run examples/{recipe}.yaml --dry-run {rest}")


def refusal(line, status=2):
    found, _, err = call(line)
    assert found == status, err
    return err


def role(rehearsed, name):
    return next(each for each in rehearsed["launch"]["roles"] if each["name"] == name)


def run(bed, recipe, *args, status=0, **options):
    """Return the run's directory, and all that was printed."""
    done = bed.mw("run", f"examples/{recipe}.yaml", "--json", *args, cwd=Path.cwd(), **options)
    assert done.returncode == status, done.stderr
    return Path(json.loads(done.stdout)["run_dir"]), done.stderr


def log(run_dir, name):
    return (run_dir / f"attempts/1/logs/{name}.log").read_text()


def steps(text):
    return [json.loads(line[13:]) for line in text.splitlines() if line[:14] == "[meshwright] {"]


def stored(run_dir):
    return b"".join(path.read_bytes() for path in run_dir.rglob("*") if path.is_file())

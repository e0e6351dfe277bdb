"""A first recipe, which runs as it is."""

import json
from collections.abc import Sequence
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic
from meshwright.recipe.reference import json_schema
from meshwright.recipe.references import escape

SCHEMA_FILE = "recipe.schema.json"
_GREETING = ("sh", "-c", "echo rank $RANK of $WORLD_SIZE, learning rate ${vars.lr}")
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Try `mw run {file}`, then add --dry-run or an override such as vars.lr=3e-4.

# site: polaris               # a shipped site or a site file; without one, this machine
# cluster: {{device: h100, nodes: 2, gpus_per_node: 8, account: my-lab, walltime: 1h}}

vars:                         # your own values, for ${{vars.NAME}}
  lr: 1e-4
env:                          # for every rank
  NCCL_DEBUG: WARN
# secrets: [WANDB_API_KEY]    # names only; the values come from your shell

roles:
  train:
    gpus: all                 # or a count; with no accelerator, any number of logical slots
    # One process for each GPU, with torchrun's variables. Your script goes here, as in
    # [python, train.py, "--lr=${{vars.lr}}"].
    run: {run}
    # stall: 10m              # fail, with stack dumps, after this long without output
"""


def write_starter(path: Path, command: Sequence[str] = ()) -> list[Path]:
    """Write a recipe that runs `command`, and the editors' schema beside it."""
    path = path / "recipe.yaml" if path.is_dir() else path
    words = [escape(word) for word in command] or _GREETING
    run = json.dumps(words, ensure_ascii=False)
    write_new(path, _TEMPLATE.format(schema=SCHEMA_FILE, file=" ".join(path.name.split()), run=run))
    write_atomic(path.with_name(SCHEMA_FILE), json.dumps(json_schema(), indent=1) + "\n")
    return [path, path.with_name(SCHEMA_FILE)]


def write_new(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError("it exists already", file=path, remedy="Give another name.") from None

"""The starter recipe that `mw init` writes, which runs without edits."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import read_json, write_atomic
from meshwright.recipe.interpolation import escape
from meshwright.recipe.reference import json_schema

SCHEMA_FILE = "recipe.schema.json"
_GREETING = ("sh", "-c", "echo rank $RANK of $WORLD_SIZE, learning rate ${vars.lr}")
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Try `mw run {file}`. Add --dry-run to see what it would do, or an override: roles.train.gpus=2.

# site: polaris               # a shipped site or a site file; without one, this machine
# cluster: {{device: h100, nodes: 2, gpus_per_node: 8, account: my-lab, walltime: 1h}}
{cluster}
vars:                         # your own values, for ${{vars.NAME}}
  lr: 1e-4
env:                          # for every rank
  NCCL_DEBUG: WARN
# secrets: [WANDB_API_KEY]    # names only; the values come from your shell

roles:
  train:
{role}
    # stall: 10m              # fail, with stack dumps, after this long without output
"""
_PER_GPU = """\
    # One process for each GPU, with torchrun's variables. Your script goes here, as in
    # [python, train.py, "--lr=${vars.lr}"]."""


@dataclass(frozen=True)
class StarterRole:
    command: Sequence[str] = ()
    per: str = "gpu"
    gpus: int | None = None
    """None means all GPUs."""
    nodes: int = 1
    env: Mapping[str, str] = field(default_factory=dict)
    note: str = ""
    """Why the command does not run once for each GPU."""
    cluster: Mapping[str, object] = field(default_factory=dict)
    """Keys of the recipe's `cluster`, besides `nodes`."""
    dialect: str = ""
    ray: bool = False

    def recipe_keys(self) -> str:
        """Return the lines that the role needs in the recipe's other sections."""
        cluster = {**({"nodes": self.nodes} if self.nodes > 1 else {}), **self.cluster}
        values = {key: escape(json.dumps(v, ensure_ascii=False)) for key, v in cluster.items()}
        lines = (
            [f"cluster: {{{', '.join(f'{k}: {v}' for k, v in values.items())}}}"] if values else []
        )
        lines += [f"log: {{dialect: {self.dialect}}}"] if self.dialect else []
        return "".join(f"{line}\n" for line in lines)

    def yaml(self) -> str:
        gpus = f"gpus: {'all' if self.gpus is None else self.gpus}"
        lines = [f"    {gpus:26}# a count or all; with no accelerator, any number of logical slots"]
        if self.per == "gpu":
            lines.append(_PER_GPU)
        else:
            note = "".join(each if each.isprintable() else " " for each in self.note)
            lines += textwrap.wrap(note, 100, initial_indent="    # ", subsequent_indent="    # ")
            lines += [f"    per: {self.per}", *(["    ray: true"] if self.ray else [])]
        words = [escape(word) for word in self.command] or _GREETING
        lines.append(f"    run: {json.dumps(words, ensure_ascii=False)}")
        if self.env:
            lines.append("    env:                      # defaults for the launcher's options")
            lines += [f"      {name}: {json.dumps(value)}" for name, value in self.env.items()]
        return "\n".join(lines)


def write_starter(path: Path, role: StarterRole) -> list[Path]:
    """Write a recipe with one role, and the editors' schema beside it."""
    schema = json_schema()
    names = chain([SCHEMA_FILE], (f"recipe.schema.{number}.json" for number in count(2)))
    schema_path = next(p for p in map(path.with_name, names) if _may_overwrite(p, schema))
    text = _TEMPLATE.format(
        schema=schema_path.name,
        file=" ".join(path.name.split()),
        cluster=role.recipe_keys(),
        role=role.yaml(),
    )
    write_new(path, text)
    write_atomic(schema_path, json.dumps(schema, indent=1) + "\n")
    return [path, schema_path]


def _may_overwrite(path: Path, schema: Mapping[str, object]) -> bool:
    """Whether `path` does not exist, or holds a version of our own schema."""
    try:
        return not path.exists() or read_json(path).get("title") == schema["title"]
    except InputError:
        return False


def write_new(path: Path, text: str) -> None:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        remedy = "Put the command into a script, and name that."
        raise InputError("a recipe is UTF-8, and an argument is not", remedy=remedy) from None
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(data)
    except FileExistsError:
        raise InputError("it exists already", file=path, remedy="Give another name.") from None

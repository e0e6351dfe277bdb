"""The settings of a torchtitan config function, read from its syntax tree. Nothing is run."""

import ast
import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.units import MIB
from meshwright.engines.external.torchtitan import LOSS_CHUNKS
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.readers.settings import Setting
from meshwright.readers.values import Unknown

_MOST_BASES = 8
_MODES = {"SelectiveAC": "selective", "FullAC": "full", "MemoryBudgetAC": "memory_budget"}


def _shipped(batch: int, seq_len: int, mode: str, **degrees: int) -> dict[str, Any]:
    settings = {f"parallelism.{name}_parallel_degree": size for name, size in degrees.items()}
    training = {"training.local_batch_size": batch, "training.seq_len": seq_len}
    return training | settings | {"activation_checkpoint.mode": mode}


_FP8 = {"model.converters": ["float8"], "compile.enable": True}
_SHIPPED = {
    "llama3_8b": _shipped(1, 8192, "selective"),
    "llama3_70b": _shipped(8, 8192, "full", tensor=8),
    "llama3_405b": _shipped(2, 8192, "full", tensor=8) | _FP8,
}
"""What the functions that torchtitan ships set, for where its source is not at hand."""


def load_config_function(sheet: SettingSheet) -> None:
    """Load the settings of the function that `--module` and `--config` name."""
    module, name = (str(sheet.need(key, "the job's own value", "")) for key in ("module", "config"))
    path = _registry(sheet, module)
    functions = _functions(path) if path else {}
    if path and name in functions:
        sheet.load(None, _FunctionReader(path, functions).settings(name, _MOST_BASES))
    elif name in _SHIPPED:
        at = sheet.sources["config"][0].setting
        sheet.load(None, [Setting(key, v, at.file, at.line) for key, v in _SHIPPED[name].items()])
        sheet.ignore(
            "config", "is taken to be as torchtitan ships it, since its source is not here."
        )
    else:
        why = "names a function whose source is not here, so torchtitan's defaults stand for it."
        sheet.ignore("config", why)


def _registry(sheet: SettingSheet, module: str) -> Path | None:
    command, relative = sheet.entry.command, module.replace(".", "/")
    folders = (f"torchtitan/models/{relative}", f"torchtitan/experiments/{relative}", relative)
    names = [*(f"{folder}/config_registry.py" for folder in folders), f"{relative}.py"]
    # Finding a package does not import it.
    installed = find_spec("torchtitan")
    roots = [command.folder if command else Path()]
    roots += [Path(installed.origin).parents[1]] if installed and installed.origin else []
    paths = (root / name for root in roots for name in names)
    return next(filter(os.path.isfile, paths), None)


def _functions(path: Path) -> dict[str, ast.FunctionDef]:
    try:
        tree = ast.parse(read_text(path, MIB))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"this is no Python source: {error}", file=path) from None
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class _FunctionReader:
    """Follows a function that builds a config, or that calls another and changes the result."""

    def __init__(self, path: Path, functions: Mapping[str, ast.FunctionDef]) -> None:
        self.path, self.functions = path, functions

    def settings(self, name: str, bases_left: int) -> Iterator[Setting]:
        body, variables = self.functions[name].body, dict[str, ast.expr]()
        returned = next((each.value for each in body if isinstance(each, ast.Return)), None)
        result = ast.unparse(returned) if isinstance(returned, ast.Name) else ""
        for statement in body:
            if isinstance(statement, ast.Assign):
                target, node = ast.unparse(statement.targets[0]), statement.value
            elif isinstance(statement, ast.Return) and statement.value and not result:
                target, node = "", statement.value
            else:
                continue
            owner, _, key = target.partition(".")
            base = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            if owner != result:
                variables[target] = node
            elif not key and base in self.functions and bases_left:
                yield from self.settings(base, bases_left - 1)
                bases_left = 0
            else:
                yield from self._assigned(key, node, variables)

    def _assigned(
        self, key: str, node: ast.expr, variables: Mapping[str, ast.expr]
    ) -> Iterator[Setting]:
        if isinstance(node, ast.Name) and node.id in variables:
            others = {name: value for name, value in variables.items() if name != node.id}
            yield from self._assigned(key, variables[node.id], others)
            return
        text = ast.unparse(node)
        found: dict[str, Any] = {}
        if key == "model_spec" and isinstance(node, ast.Call):
            flavor = _constant(node.args[0]) if node.args else None
            converters = [word for word in ("Float8", "MXFP8") if word in text]
            found = {"model.flavor": flavor, "model.converters": converters}
        elif key == "loss":
            found = {"loss.num_chunks": LOSS_CHUNKS if "Chunked" in text else 1}
        elif key == "activation_checkpoint" and "mode=" not in text:
            modes = (mode for word, mode in _MODES.items() if word in text)
            found = {f"{key}.mode": next(modes, "none")}
        elif isinstance(node, ast.Call) and key.count(".") == 0:
            for keyword in node.keywords:
                name = f"{key}.{keyword.arg}".lstrip(".")
                yield from self._assigned(name, keyword.value, variables)
        elif (value := _constant(node)) is not None or text == "None":
            found = {key: value}
        else:
            unknown = Unknown(f"Python computes it, as {text[:60]}", self.path, node.lineno)
            yield Setting(key, None, self.path, node.lineno, unknown)
        yield from (Setting(name, value, self.path, node.lineno) for name, value in found.items())


def _constant(node: ast.expr) -> Any:
    """Return the value of a literal or of a product of two numbers, and None for all else."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        left, right = _constant(node.left), _constant(node.right)
        return left * right if isinstance(left, int) and isinstance(right, int) else None
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None

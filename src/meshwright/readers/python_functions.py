"""References such as `task.py:reward`, and the signatures behind them, read from the source."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.readers.training_script import bound_names, uses_trl, without_training

_REFERENCE = re.compile(r"(.+?\.py|[^\W\d][\w.]*):([^\W\d]\w*)(\(.*\))?", re.DOTALL)
_MOST_HOPS = 8


@dataclass(frozen=True)
class PythonReference:
    """`FILE.py:NAME` or `MODULE:NAME`. With `(ARGUMENTS)` after it, the result of calling that."""

    place: str
    name: str
    call: str = ""

    @classmethod
    def parse(cls, text: str) -> "PythonReference":
        if not (match := _REFERENCE.fullmatch(text.strip())):
            raise InputError(
                f"{text!r} names no function", remedy="Write FILE.py:FUNCTION or MODULE:FUNCTION."
            )
        reference = cls(match[1], match[2], match[3] or "")
        reference.arguments()
        return reference

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        try:
            call = ast.parse(f"f{self.call or '()'}", mode="eval").body
            if isinstance(call, ast.Call):
                named = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
                return [ast.literal_eval(each) for each in call.args], named
        except (SyntaxError, ValueError):
            pass
        raise InputError(
            f"cannot read the arguments of {self}",
            remedy="Give constants only, or make the call in a file of your own and name that.",
        )

    def __str__(self) -> str:
        return f"{self.place}:{self.name}{self.call}"


@dataclass(frozen=True)
class FunctionSignature:
    """The arguments that a function takes by name."""

    name: str
    arguments: Sequence[str] = ()
    required: Sequence[str] = ()
    takes_any: bool = False
    """Whether it has `**kwargs`."""
    for_trl: bool = False
    """Whether its file imports TRL."""

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, for_trl: bool) -> "FunctionSignature":
        parameters = inspect.signature(function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        required = [each.name for each in named if each.default is each.empty]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return cls(name, [each.name for each in named], required, takes_any, for_trl)


def parse_python(path: Path) -> ast.Module:
    try:
        return ast.parse(read_text(path), str(path))
    except SyntaxError as error:
        raise InputError(f"not valid Python: {error.msg}", file=path, line=error.lineno) from None


def defined_names(module: ast.Module, wanted: str) -> set[str]:
    """Return the names that loading a file for `wanted` defines. `*` stands for unknown ones."""
    loaded = without_training(module, [wanted])
    shared = (x for node in ast.walk(loaded) if isinstance(node, ast.Global) for x in node.names)
    return bound_names(module.body) | bound_names(loaded.body) | set(shared)


def find_module(name: str, folders: Sequence[str]) -> Path | None:
    """Return a module's source file, without importing the packages above it."""
    origin = None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, list(folders))) is None:
            return None
        origin, folders = spec.origin, spec.submodule_search_locations or ()
    return Path(origin) if origin and origin.endswith(".py") else None


def read_signatures(path: Path, name: str, folders: Sequence[str]) -> list[FunctionSignature]:
    """Return the signature of a function, or of each in a list, where the source alone tells it.

    Imports are followed into `folders`. A decorated function may take anything, and is left out.
    """
    module = parse_python(path)
    source = _Source(path, without_training(module, [name]), folders, _MOST_HOPS)
    return [replace(each, for_trl=uses_trl(module)) for each in source.named(name)]


@dataclass(frozen=True)
class _Source:
    path: Path
    module: ast.Module
    folders: Sequence[str]
    hops: int

    def _definition(self, name: str) -> ast.stmt | None:
        """Return the last statement that defines a name. A lazy package does so under an `if`."""
        for statement in reversed(self.module.body):
            if name in bound_names([statement]):
                if isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test):
                    return replace(self, module=ast.Module(statement.body, []))._definition(name)
                return statement
        return None

    def named(self, name: str) -> list[FunctionSignature]:
        further = replace(self, hops=self.hops - 1)
        match self._definition(name) if self.hops else None:
            case ast.FunctionDef(args=args, decorator_list=[]):
                return [_signature(name, args)]
            case ast.AsyncFunctionDef(args=args, decorator_list=[]):
                return [_signature(name, args)]
            case ast.Assign(targets=[ast.Name()], value=value):
                return further._valued(name, value)
            case ast.ImportFrom() as statement:
                return further._imported(name, statement)
        return []

    def _valued(self, name: str, value: ast.expr) -> list[FunctionSignature]:
        match value:
            case ast.Name(id=other):
                return self.named(other)
            case ast.Lambda(args=args):
                return [_signature(name, args)]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [each for item in items for each in self._valued(name, item)]
        return []

    def _imported(self, name: str, statement: ast.ImportFrom) -> list[FunctionSignature]:
        folders = [str(self.path.parents[statement.level - 1])] if statement.level else self.folders
        if not statement.module or not (path := find_module(statement.module, folders)):
            return []
        original = next(x.name for x in statement.names if name == (x.asname or x.name))
        return replace(self, path=path, module=parse_python(path)).named(original)


def _signature(name: str, args: ast.arguments) -> FunctionSignature:
    placed = [each.arg for each in (*args.posonlyargs, *args.args)]
    keywords = dict(zip((each.arg for each in args.kwonlyargs), args.kw_defaults, strict=True))
    required = placed[: len(placed) - len(args.defaults)]
    required += [keyword for keyword, default in keywords.items() if default is None]
    return FunctionSignature(name, [*placed, *keywords], required, args.kwarg is not None)

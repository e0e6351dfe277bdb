"""The commands that Python source starts, from its syntax tree. Nothing is imported or run."""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from meshwright.readers.values import UNKNOWN

_WORTH_PARSING = re.compile(
    r"subprocess|system|popen|exec|spawn|start_processes|launch|distributed"
)
_RUNS_COMMAND = re.compile(
    r"subprocess\.(run|call|check_call|check_output|Popen|getoutput|getstatusoutput)"
    r"|os\.(system|popen|execvp?e?)"
)
_FILLS_NODE = re.compile(
    r"torch\.multiprocessing\.(spawn\.)?(spawn|start_processes)|torch\.distributed\.run\.(main|run)"
    r"|torch\.distributed\.launcher\.(api\.)?elastic_launch|accelerate\.notebook_launcher"
)
_READS_RANK = re.compile(r"""["'](LOCAL_)?RANK["'](?!\]\s*=[^=])""")
_ASKS_RANK = re.compile(r"rank|world_size|is_(main|master)|torchelastic", re.IGNORECASE)
_LEAVES = re.compile(r"return|(sys\.)?exit\(|raise SystemExit")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MAX_LOOKUPS = 200


@dataclass(frozen=True)
class ProcessStart:
    """A call that starts processes, with either a `command` or a `function`."""

    line: int
    conditional: bool
    command: list[str] | str = ""
    """Arguments, or text for a shell."""
    function: str = ""
    """The name of a library's function that starts a process for each GPU."""


def python_starts(source: str) -> Iterator[ProcessStart]:
    """Yield the calls that start processes, except those guarded by a test of the rank."""
    if not _WORTH_PARSING.search(source):
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        yield from _Program(tree, bool(_READS_RANK.search(source))).starts(tree, False)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # Python will say so when the rank starts.


class _Program:
    def __init__(self, tree: ast.Module, reads_rank: bool) -> None:
        self._reads_rank = reads_rank
        self._imports: dict[str, str] = {}
        self._values: dict[str, ast.expr] = {}
        self._unread: dict[str, list[_Definition]] = defaultdict(list)
        """Functions and classes by name. Each is read where it is first used."""
        self._lookups = 0
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._imports |= {name.asname: name.name for name in node.names if name.asname}
            elif isinstance(node, ast.ImportFrom):
                self._imports |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self._values.setdefault(node.targets[0].id, node.value)
            elif isinstance(node, _Definition):
                self._unread[node.name].append(node)

    def starts(self, node: ast.AST, conditional: bool) -> Iterator[ProcessStart]:
        if isinstance(node, ast.Call):
            yield from self._call(node, conditional)
        elif isinstance(node, ast.Name | ast.Attribute):
            name = node.id if isinstance(node, ast.Name) else node.attr
            for definition in self._unread.pop(name, ()):
                yield from self.starts(definition, conditional)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, _Definition) and child.name != "__init__":
                continue
            test = ast.unparse(child.test) if isinstance(child, ast.If) else None
            if test is None or not _ASKS_RANK.search(test) or self._only_counts(test):
                branches = test is not None and "__name__" not in test
                yield from self.starts(child, conditional or branches)
            elif isinstance(child, ast.If) and _LEAVES.match(ast.unparse(child.body[-1])):
                return  # Only some ranks reach the rest, so it is guarded too.

    def _only_counts(self, test: str) -> bool:
        """Return whether a test such as `world_size > 1` counts GPUs, and guards no rank."""
        return not self._reads_rank and "world_size" in test and "rank" not in test

    def _call(self, call: ast.Call, conditional: bool) -> Iterator[ProcessStart]:
        first, dot, rest = ast.unparse(call.func).partition(".")
        name = self._imports.get(first, first) + dot + rest
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        if _FILLS_NODE.fullmatch(name):
            single = "nprocs" in given and ast.unparse(given["nprocs"]) == "1"
            if not (single or ("multiprocessing" in name and self._reads_rank)):
                yield ProcessStart(call.lineno, conditional, function=name)
        elif _RUNS_COMMAND.fullmatch(name):
            arguments = call.args[1:] if name.startswith("os.exec") else call.args
            if command := next(iter(arguments), given.get("args")):
                self._lookups = 0
                yield ProcessStart(call.lineno, conditional, self._value(command))

    def _value(self, node: ast.expr) -> list[str] | str:
        """Return the text or the list of words that an expression gives, as far as is known."""
        self._lookups += 1
        match node:
            case _ if self._lookups > _MAX_LOOKUPS:
                return UNKNOWN
            case ast.Constant(value):
                return str(value)
            case ast.Name(name) if name in self._values:
                return self._value(self._values[name])
            case ast.Attribute(ast.Name("sys"), "executable"):
                return "python"
            case ast.List(items) | ast.Tuple(items):
                return [word for item in items for word in _words(self._value(item))]
            case ast.JoinedStr(parts):
                return "".join(" ".join(_words(self._value(part))) for part in parts)
            case ast.BinOp(left, ast.Add(), right):
                first, second = self._value(left), self._value(right)
                if isinstance(first, str) and isinstance(second, str):
                    return first + second
                return [*_words(first), *_words(second)]
            case ast.Starred(inner) | ast.FormattedValue(inner) | ast.BinOp(inner, ast.Mod()):
                return self._value(inner)
            case ast.Call(ast.Attribute(ast.Name("shlex" | "shutil")) | ast.Name("str"), [inner]):
                return self._value(inner)
            case ast.Call(ast.Attribute(_, "join"), [inner]):
                return " ".join(_words(self._value(inner)))
            case ast.Call(ast.Attribute(inner, "split" | "format" | "strip")):
                return self._value(inner)
        return UNKNOWN


def _words(value: list[str] | str) -> list[str]:
    return [value] if isinstance(value, str) else value

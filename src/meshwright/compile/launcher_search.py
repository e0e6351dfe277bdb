"""Finding the launcher that a command would start, by reading its scripts. Nothing is run."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from meshwright.agent.environment import ALL_MASKS
from meshwright.agent.launchers import PYTHON, Launcher, launcher_of, python_target
from meshwright.base.errors import InputError
from meshwright.readers.files import LenientFiles, absolute
from meshwright.readers.python_source import python_starts
from meshwright.readers.values import (
    Unknown,
    Word,
    from_marked,
    literal,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"),
    *("SLURM_PROCID", "SLURM_LOCALID", "TORCHELASTIC_RUN_ID"),
)
_RANK = Unknown("it depends on the rank")
# Given any of these, DeepSpeed's runner replaces the mask with one that counts from device 0.
_IGNORES_MASK = re.compile(r"--(num_gpus|num_accelerators|include|exclude)\b")


@dataclass(frozen=True)
class FoundLauncher:
    launcher: Launcher
    script: Path | None
    """The file that starts it, or None if the command line itself does."""
    line: int
    conditional: bool
    """Whether it stands in a branch that may not be taken."""
    picks_devices: bool = False
    """Whether it, or the script before it, replaces the device mask that it is given."""


def find_launchers(
    argv: Sequence[str], folder: Path, env: Mapping[str, str]
) -> list[FoundLauncher]:
    """Return the launchers that a command starts, in order.

    One that a script starts only after it has asked for its rank, or has taken its rank's device,
    is left out: such a script expects to be started for each GPU.
    """
    if _is_plain_python(argv, folder):
        return []
    search = _Search(folder, env)
    search.follow(argv)
    return list(dict.fromkeys(search.found))


def _is_plain_python(argv: Sequence[str], folder: Path) -> bool:
    """Return whether a command is Python that starts no process, which needs no bash reader."""
    if not (argv and PYTHON.fullmatch(argv[0].rpartition("/")[2])) or launcher_of(argv):
        return False
    kind, words = python_target(argv)
    if not words:
        return False
    if kind == "-c":
        return not any(python_starts(words[0]))
    files = LenientFiles()
    found = (files.find(name, folder, None)[0] for name in _python_files(kind, words[0]))
    return not any(any(python_starts(files.load(path).text)) for path in found if path)


def _python_files(kind: str, target: str) -> list[str]:
    """Return the files that may hold what `python_target` named."""
    if kind != "-m":
        return [target]
    module = target.replace(".", "/")
    return [f"{module}.py", f"{module}/__main__.py"]


class _Search:
    """Watches the command lines that the bash reader meets, and looks into Python programs too."""

    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        from meshwright.readers.reading import Caller, new_shell

        self.found: list[FoundLauncher] = []
        self._masks = {name: env.get(name) for name in ALL_MASKS}
        self._shell = new_shell(Caller((), env, absolute(folder)), LenientFiles())
        self._shell.doubts_unset = True  # The job's nodes may set what this machine does not.
        self._shell.programs.intercept = self._see
        self._shell.programs.follows_directives = False
        self._python_place: tuple[Path | None, int, int] | None = None
        """The Python call being followed, and how many shell scripts were open around it."""
        for name in _RANK_VARIABLES:
            self._shell.assign(name, unknown_value(_RANK))
            self._shell.assignments.mark(name, "x")

    def follow(self, argv: Sequence[str]) -> None:
        # A script past the reader's limits is left to the agent, which watches for launchers too.
        with suppress(InputError, RecursionError), self._shell.landing("exit", "return"):
            self._start(["env", *argv])

    def _start(self, argv: Sequence[str]) -> None:
        lost = Unknown("Python computes it")
        self._shell.programs.start([Word(from_marked(word, lost)) for word in argv])

    def _see(self, words: list[Word]) -> bool:
        """Note a launcher, or look into a Python program. Return whether that settles a command."""
        argv = [text_of(word.value) for word in words if not vanishes(word.value)]
        if launcher := launcher_of(argv):
            self._add(launcher, words)
            self._shell.print(unknown_value(Unknown("its output")), Unknown("its status"))
        elif PYTHON.fullmatch(argv[0].rpartition("/")[2]):
            self._python_command(argv)
        elif argv[0].endswith(".py"):
            self._python_file(argv[0])
        return launcher is not None

    def _add(self, launcher: Launcher, words: Sequence[Word] = ()) -> None:
        shell = self._shell
        exported = shell.state.exported()
        masks = {name: exported[name] for name in ALL_MASKS if name in exported}
        devices = [*masks.values()]
        for before, word in pairwise(words):
            if "--include" in f"{before.text} {word.text}":
                devices.append(word.value)
        # After `[ $RANK = 0 ] || exit`, only some ranks are left.
        left = [cause for jump, _, cause in shell.pending if not jump.failure]
        causes = [*shell.conditions, *left, *map(unknown_in, devices)]
        if launcher.starts_nothing or any(each and each.cause == _RANK.cause for each in causes):
            return
        now = {name: text_of(masks[name]) if name in masks else None for name in ALL_MASKS}
        picks = now != self._masks
        if "deepspeed" in launcher.name:
            picks |= any(_IGNORES_MASK.match(word) for word in launcher.arguments)
        script, line = shell.place()
        if self._python_place and self._python_place[2] == len(shell.scripts):
            script, line, _ = self._python_place
        script = script and script.absolute()
        self.found.append(FoundLauncher(launcher, script, line, bool(shell.conditions), picks))

    def _python_command(self, argv: list[str]) -> None:
        kind, words = python_target(argv)
        if not words or words[0] == "-":
            self._python(text_of(self._shell.state.input or ()), None)
        elif kind == "-c":
            self._python(words[0], None)
        else:
            for file in _python_files(kind, words[0]):
                self._python_file(file)

    def _python_file(self, name: str) -> None:
        if source := self._shell.written.find(Word(literal(name))):
            self._python(source.text, source.path)

    def _python(self, text: str, path: Path | None) -> None:
        shell, outer = self._shell, self._python_place
        for start in python_starts(text):
            place = (path, start.line) if path else shell.place()
            self._python_place = *place, len(shell.scripts)
            if start.function:
                action = partial(self._add, Launcher(start.function, "node"))
            elif isinstance(start.command, str):
                action = partial(self._start, ["sh", "-c", start.command])
            else:
                action = partial(self._start, start.command)
            if start.conditional or start.function:
                action = partial(shell.fork, Unknown("Python decides"), action)
            shell.subshell(action)
        self._python_place = outer

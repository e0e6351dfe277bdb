"""Reading a script, a command or a config into settings with their file and line."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from meshwright.base.errors import InputError
from meshwright.readers.commands import ProgramStart
from meshwright.readers.configs import Config
from meshwright.readers.files import CONFIG_FORMATS, Files, absolute
from meshwright.readers.secrecy import concealed
from meshwright.readers.settings import Setting
from meshwright.readers.values import (
    Source,
    Span,
    Unknown,
    Value,
    Word,
    any_words,
    literal,
    text_of,
)

if TYPE_CHECKING:
    from meshwright.readers.bash.interpreter import Shell


class Caller(NamedTuple):
    """All that a script gets from outside itself."""

    arguments: Sequence[str]
    env: Mapping[str, str]
    folder: Path
    nodes: int | None = None
    gpus_per_node: int | None = None


class Reading:
    """What a script, a command or a config says. A config has no `caller`."""

    def __init__(self, source: Source, files: Files, caller: Caller | None) -> None:
        self.source, self.files, self.caller = source, files, caller
        self.path = source.path
        self.commands: list[ProgramStart] = []
        self.directives: list[Setting] = []
        self.stopped: Unknown | None = None
        """Where the script is certain to give up, by `exit` or by a syntax error."""
        self.gaps: list[Unknown] = []
        """What could not be read and may have set anything, such as a missing sourced file."""
        self.consulted: set[str] = set()
        """The caller's variables whose values the script looks at."""
        self.replaced: Mapping[str, tuple[Path | None, int]] = {}
        """The caller's variables that the script assigns, each with the place."""
        self.self_references: dict[Span, str] = {}
        self.written: Mapping[str, Value] = {}
        """The files that the script would write, by the identity of each path."""
        self.opened: dict[Config, Callable[[Reading], Config | None]] = {}
        """Each config that was asked for, with the way to find it in another reading."""
        self.entry_config: Config | None = None
        self._configs: dict[object, Config] = {}
        if caller is None:
            self.entry_config = self.config_at(source.path or Path())
            self.opened[self.entry_config] = lambda other: other.entry_config
        else:
            self._follow(caller)

    def _follow(self, caller: Caller) -> None:
        shell = new_shell(caller, self.files)
        name = literal(_as_called(self.path, caller.folder) if self.path else "bash")
        shell.state.name = name
        with within_limits(shell), shell.landing("exit", "return") as ended:
            shell.programs.enter(self.source.value(), self.source, name)
        self.commands = shell.programs.commands
        self.stopped = (ended[0].failure if ended else None) or shell.stopped
        self.gaps = list(dict.fromkeys(shell.gaps))
        self.consulted, self.replaced = shell.consulted, shell.replaced
        self.self_references, self.written = shell.self_references, shell.state.files
        if shell.programs.allocation:
            self.directives = list(shell.programs.allocation.settings)

    @property
    def guesses(self) -> list[Unknown]:
        """The files that were not where their names say, and were found nearby instead."""
        found = [each for each in self.files.references if each.is_guess]
        notes = (
            Unknown(f"{word.text} is taken to be {path}", word.file, word.line)
            for word, path, *_ in found
        )
        return list(dict.fromkeys(notes))

    def config_at(self, path: Path) -> Config:
        """Return the config in a file."""
        key = absolute(path)
        if key not in self._configs:
            source = self.files.load(path)
            config = Config(source.value(), _format(str(path), source.text), source.path)
            self._configs[key] = config
            self.opened[config] = lambda other: other.config_at(other.files.moved.get(key, key))
        return self._configs[key]

    def config(
        self, named_by: Setting | Word | None, command: ProgramStart | None = None
    ) -> Config | None:
        """Return the config that a setting or an argument names, or None if it is not there."""
        words = named_by.words if isinstance(named_by, Setting) else [named_by]
        if not words or words[0] is None:
            return None
        word, name = words[0], text_of(words[0].value)
        users = [command] if command else self.commands[::-1]
        if name.lstrip().startswith("{") and isinstance(named_by, Setting):
            return self._inline(named_by)
        for user in users:
            from meshwright.readers.bash.written_files import file_key

            key = file_key(word.value, user.context.folder_value)
            if key in user.context.files:
                return self.written_config(self.commands.index(user), key)
        folder = users[0].folder if users else absolute(".")
        path, is_guess = self.files.find(name, folder, word.file or self.path)
        if path is None:
            return None
        self.files.refer(word, path, folder, is_guess=is_guess)
        return self.config_at(path)

    def written_config(self, index: int, key: str) -> Config | None:
        """Return a config that the script has written by the time of its command at `index`."""
        content = self.commands[index].context.files.get(key)
        if content is None:
            return None
        if unknown := any_words(content[:1]):
            message = f"the script writes {Path(key).name} from {unknown.cause}"
            remedy = "Write that config beforehand, and name it in the script."
            raise InputError(message, file=unknown.file, line=unknown.line, remedy=remedy)
        return self._from_text(content, key, partial(Reading.written_config, index=index, key=key))

    def _inline(self, setting: Setting) -> Config | None:
        def again(other: Reading, index: int) -> Config | None:
            return other.config(other.commands[index].get(setting.name))

        index = next((i for i, c in enumerate(self.commands) if setting in c.settings), None)
        find = (lambda other: None) if index is None else partial(again, index=index)
        return self._from_text(setting.words[0].value, ".json", find)

    def _from_text(
        self, content: Value, name: str, again: Callable[["Reading"], Config | None]
    ) -> Config:
        if content not in self._configs:
            config = Config(content, _format(name, text_of(content)), Word(content).file)
            self._configs[content], self.opened[config] = config, again
        return self._configs[content]


def _format(name: str, text: str) -> str:
    guess = "json" if text.lstrip().startswith("{") else "yaml"
    return CONFIG_FORMATS.get(Path(name).suffix.lower(), guess)


def _as_called(path: Path, folder: Path) -> str:
    return str(path if folder == absolute(".") else absolute(path))


def new_shell(caller: Caller, files: Files) -> "Shell":
    """Return a shell as the caller would start it."""
    from meshwright.readers.bash.interpreter import Shell
    from meshwright.readers.bash.state import ShellVariable, State

    env = {name: value for name, value in caller.env.items() if name not in ("PWD", "IFS")}
    for name, count in (
        ("SLURM_NNODES", caller.nodes),
        ("SLURM_GPUS_ON_NODE", caller.gpus_per_node),
    ):
        if count:
            env.setdefault(name, str(count))
    if caller.nodes:
        env.setdefault("SLURM_JOB_NUM_NODES", str(caller.nodes))
    variables = {name: ShellVariable({0: concealed(literal(env[name]), name)}, "x") for name in env}
    variables["IFS"] = ShellVariable({0: literal(" \t\n")})
    state = State(variables, literal(str(caller.folder)))
    state.arguments = tuple(concealed(literal(argument)) for argument in caller.arguments)
    shell = Shell(state, files)
    shell.programs.nodes, shell.programs.gpus_per_node = caller.nodes, caller.gpus_per_node
    return shell


@contextmanager
def within_limits(shell: "Shell") -> Iterator[None]:
    """Refuse a script whose brackets or commands nest deeper than Python can follow."""
    try:
        yield
    except RecursionError:
        raise shell.refuse("the script is nested too deeply to read") from None


def _caller(
    arguments: Sequence[str],
    env: Mapping[str, str] | None,
    folder: Path | None,
    nodes: int | None,
    gpus_per_node: int | None,
) -> Caller:
    variables = dict(os.environ if env is None else env)
    return Caller(tuple(arguments), variables, absolute(folder or "."), nodes, gpus_per_node)


def read_script(
    path: Path | str,
    arguments: Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    folder: Path | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    text: str | None = None,
) -> Reading:
    """Read a shell script without running any of it.

    `nodes` and `gpus_per_node` answer a script that asks the machine or the scheduler for them.
    `text` is read in place of what the file holds.
    """
    files = Files(None if text is None else {absolute(path): text})
    caller = _caller(arguments, env, folder, nodes, gpus_per_node)
    return Reading(files.load(Path(path)), files, caller)


def read_command(
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    folder: Path | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
) -> Reading:
    """Read a command line, and the scripts that it starts."""
    caller = _caller((), env, folder, nodes, gpus_per_node)
    return Reading(Source(None, " ".join(map(_quoted, argv)) + "\n"), Files(), caller)


def _quoted(argument: str) -> str:
    found = re.match(r"[A-Za-z_]\w*=", argument)
    name = found[0] if found else ""
    return name + shlex.quote(argument[len(name) :])


def read_config(path: Path | str) -> Reading:
    """Read a YAML, JSON or TOML file."""
    files = Files()
    return Reading(files.load(Path(path)), files, None)

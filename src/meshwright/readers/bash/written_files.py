"""The files that a script writes and reads back, kept in memory, and redirections to them."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from meshwright.base.errors import InputError
from meshwright.readers.bash import printing
from meshwright.readers.bash.outline import Redirection
from meshwright.readers.files import CONFIG_FORMATS, Files, absolute
from meshwright.readers.values import (
    UNKNOWN,
    Source,
    Value,
    Word,
    identity,
    literal,
    part,
    text_of,
    unknown_in,
    unknown_value,
)

if TYPE_CHECKING:
    from meshwright.readers.bash.interpreter import Shell

FILE_UTILITIES = ("cat", "tee", "cp", "mv", "envsubst", "realpath", "readlink")
_TEMPLATES = (*CONFIG_FORMATS, ".template", ".tmpl", ".tpl", ".in")


def full_path(name: Value, folder: Value) -> Value:
    """Return a path from the root, as far as it is known."""
    path = name if text_of(name)[:1] in ("/", UNKNOWN) else folder + literal("/") + name
    text = text_of(path)
    return (
        path
        if UNKNOWN in text or posixpath.normpath(text) == text
        else literal(posixpath.normpath(text))
    )


def file_key(name: Value, folder: Value) -> str:
    return posixpath.normpath(identity(full_path(name, folder)))


class WrittenFiles:
    def __init__(self, shell: "Shell", files: Files) -> None:
        self._shell, self.files = shell, files
        self.first_folder = Path(text_of(shell.state.folder))

    @property
    def folder(self) -> Path:
        """The current folder, or the first one if a `cd` went to an unknown place."""
        folder = self._shell.state.folder
        return self.first_folder if unknown_in(folder) else Path(text_of(folder))

    def full_path(self, name: Value) -> Value:
        return full_path(name, self._shell.state.folder)

    def content(self, name: Value) -> Value | None:
        """Return what the script has written to a file."""
        return self._shell.state.files.get(file_key(name, self._shell.state.folder))

    def write(self, name: Value, content: Value, *, append: bool = False) -> None:
        state = self._shell.state
        if text_of(name).startswith("/dev/"):
            return
        if append:
            is_known = self.content(name) is not None or self.exists(name)
            content = (self.read(name) if is_known else ()) + content
        self._shell.spend(len(state.files) // 256)
        state.files = {**state.files, file_key(name, state.folder): self._shell.sized(content)}

    def rewrite_unknown(self, program: str, arguments: Sequence[Word]) -> None:
        """Note that a tool such as `yq -i` changes configs in place, in a way that is not read."""
        if any(re.fullmatch(r"-\w*i[\w.]*|--inplace|put", word.text) for word in arguments):
            lost = unknown_value(self._shell.unknown(f"the output of `{program}`"))
            for word in arguments:
                if word.text.endswith(_TEMPLATES):
                    self.write(word.value, lost)

    def temporary(self, content: Value) -> Value:
        """Return the name of the pipe that `<(...)` gives."""
        name = literal(f"/proc/self/fd/{len(self._shell.state.files) + 64}")
        self.write(name, content)
        return name

    def exists(self, name: Value) -> bool:
        is_here = not unknown_in(self.full_path(name))
        return self.content(name) is not None or (
            is_here and self.files.exists(absolute(text_of(name), self.folder))
        )

    def find(self, word: Word) -> Source | None:
        """Return the script or config on disk that a word names, and note the reference."""
        file = self._shell.place()[0]
        path, is_guess = self.files.find(text_of(word.value), self.folder, file)
        if path is None:
            return None
        source = self.files.load(path)
        self.files.refer(word, path, self.folder, is_guess=is_guess)
        return source

    def read(self, name: Value) -> Value:
        """Return a file's content. Of those on disk only configs are read, never keys or data."""
        content = self.content(name)
        if content is None and text_of(name).endswith(_TEMPLATES):
            with suppress(InputError):
                source = self.find(Word(name))
                content = source.value() if source else None
        if content is None:
            return unknown_value(self._shell.unknown("a file is read where the job runs"))
        return content

    def redirected(self, redirections: Sequence[Redirection]) -> AbstractContextManager[None]:
        return self._redirected(redirections) if redirections else nullcontext()

    @contextmanager
    def _redirected(self, redirections: Sequence[Redirection]) -> Iterator[None]:
        shell = self._shell
        given, printed = shell.state.input, shell.state.output
        reads, target, append = False, None, False
        for descriptor, operator, word, document in redirections:
            value = shell.expander.value(document[0] if document else word.parts)
            if operator[0] == "<" and descriptor in ("", "0"):
                reads = True
                value = value + printing.NEWLINE if operator == "<<<" else value
                shell.state.input = value if operator.startswith("<<") else self.read(value)
            elif operator[0] != "<" and descriptor in ("", "1"):
                target, append = (
                    literal("/dev/null") if operator == ">&" else value,
                    ">>" in operator,
                )
        if target is not None:
            shell.state.output = ()
        try:
            yield
        finally:
            if reads:
                shell.state.input = given
            if target is not None:
                output, shell.state.output = shell.state.output, printed
                self.write(target, output or (), append=append)

    def utility(self, name: str, values: list[Value]) -> Value | None:
        """Follow a utility that moves text between files. Return its output, if that is known."""
        given = self._shell.state.input
        options = [text for text in map(text_of, values) if text.startswith("-")]
        paths = [value for value in values if not text_of(value).startswith("-")]
        if name in ("realpath", "readlink"):
            is_plain = len(paths) == 1 and not any("relative" in option for option in options)
            return self.full_path(paths[0]) + printing.NEWLINE if is_plain else None
        if name == "cat":
            return sum(map(self.read, paths), ()) if paths else given
        if name == "envsubst":
            return self._with_variables(given) if given and not values else None
        if name == "tee":
            given = (
                unknown_value(self._shell.unknown("the input of `tee`")) if given is None else given
            )
            for path in paths:
                self.write(path, given, append="-a" in options)
            return given
        if len(paths) == 2 and text_of(paths[1]).endswith(_TEMPLATES):
            self.write(paths[1], self.read(paths[0]))
        return ()

    def _with_variables(self, template: Value) -> Value:
        exported, position = self._shell.state.exported(), 0
        result: Value = ()
        for found in re.finditer(r"\$(?:(\w+)|\{(\w+)\})", text_of(template)):
            self._shell.spend(len(result) // 64 + 1)
            result += part(template, position, found.start()) + exported.get(
                found[1] or found[2], ()
            )
            position = found.end()
        return result + part(template, position)

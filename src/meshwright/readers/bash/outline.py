"""Reducing a script to its outline: keywords and operators, with `c` for each command.

tree-sitter-bash nests compound commands well, but misreads some ordinary words, redirections and
pipelines without an error. It takes `a && b > log | tee` as `(a && b) | tee`, for example. So it is
given only the outline, and the rest is kept here, by its place in that outline.
"""

import re
from typing import NamedTuple

from meshwright.readers.bash.words import (
    PLACEHOLDER_WORD,
    BashSyntaxError,
    Parts,
    ShellWord,
    Text,
    WordScanner,
)
from meshwright.readers.values import Passage, Value


class Redirection(NamedTuple):
    descriptor: str
    operator: str
    target: ShellWord
    document: list[Parts]
    """The body of a here-document, once its lines have been reached."""


class Simple(NamedTuple):
    """A command's words. `kind` is `[[` or `((` for a test, and else says what the words are."""

    kind: str
    words: list[ShellWord]
    redirections: list[Redirection]
    passage: Passage
    start: int


_BLANK = re.compile(r"(?:[^\S\n]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"&&|\|[|&]?|;;&?|;&|&(?!>)|[;()\n]")
_REDIRECTION = re.compile(r"(\d*|\{\w+\})(<<<|<<-?|&>>?|[<>]&|>>|>\||<>|[<>](?!\())")
_KEYWORD = re.compile(
    r"(if|then|elif|else|fi|while|until|do|done|for|select|case|esac|function|time|[{}!]|\[\[)"
    r"(?=[\s;&|()<>]|\Z)"
)
_FUNCTION = re.compile(r"([\w:.+-]+)[ \t]*\([ \t]*\)")
_FUNCTION_NAME = re.compile(r"[ \t]+([^\s(){}]+)(?:[ \t]*\([ \t]*\))?")
_IN = re.compile(r"\s*in(?=[\s;]|\Z)")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_CLOSING = ("fi", "done", "esac", "}", ")")


class Outline:
    """The outline of a script, or with `nested`, of the commands up to an unmatched `)`."""

    def __init__(self, scanner: WordScanner, start: int = 0, nested: bool = False) -> None:
        self._scanner, self.passage, self.end = scanner, scanner.passage, start
        self.tokens: list[str] = []
        self.commands: dict[int, Simple] = {}
        """What each token stands for, by its offset in the outline."""
        self.offsets: dict[int, int] = {}
        """Where each token is in the script."""
        self.pipes: set[int] = set()
        """The offsets of each `|`, which the outline has as `&&`."""
        self.negated: set[int] = set()
        """The offsets of the pipelines that follow a `!`."""
        self.error: BashSyntaxError | None = None
        self.tree: object = None
        self._text, self._size = self.passage.text, 0
        self._documents: list[Redirection] = []
        try:
            self._read(nested)
        except BashSyntaxError as error:
            if nested:
                raise
            self.error = error

    def _emit(self, token: str, command: Simple | None = None) -> None:
        self._scanner.count(self.end - 1)
        if command:
            self.commands[self._size] = command
        self.offsets[self._size] = command.start if command else max(self.end - 1, 0)
        self.tokens.append(token)
        self._size += len(token) + 1

    def _new(self, kind: str = "") -> Simple:
        return Simple(kind, [], [], self.passage, self.end)

    def _skip(self, *, lines: bool = False) -> None:
        while blank := _BLANK.match(self._text, self.end):
            self.end = blank.end()
            if not (lines and self._text.startswith("\n", self.end)):
                return
            self.end += 1
            self._read_documents()

    def _read(self, nested: bool) -> None:
        text, depth, start = self._text, 0, self.end
        while True:
            self._skip(lines=not self.tokens or self.tokens[-1] not in ("c", *_CLOSING))
            if self.end >= len(text):
                break
            if text.startswith("((", self.end) and self._arithmetic():
                continue
            if operator := _OPERATOR.match(text, self.end):
                self.end = operator.end()
                depth += (operator[0] == "(") - (operator[0] == ")")
                if nested and depth < 0:
                    return
                self._operator(operator[0])
            elif keyword := _KEYWORD.match(text, self.end):
                self.end = keyword.end()
                self._keyword(keyword[0])
            elif function := _FUNCTION.match(text, self.end):
                self._function(function)
            else:
                self._emit("c", self._words(self._new()))
        if nested:
            raise BashSyntaxError("no closing )", max(start - 1, 0))

    def _operator(self, operator: str) -> None:
        if operator in (";;", ";&", ";;&"):
            self._emit(";;", self._new(operator))
            self._patterns()
        elif operator in _CLOSING:
            self._emit(operator, self._words(self._new(), only_redirections=True))
        elif operator in ("|", "|&"):
            self.pipes.add(self._size)
            self._emit("&&")
        else:
            self._emit(operator.replace("\n", ";"))
            if operator == "\n":
                self._read_documents()

    def _keyword(self, keyword: str) -> None:
        if keyword in _CLOSING:
            self._emit(keyword, self._words(self._new(), only_redirections=True))
        elif keyword == "[[":
            self._emit("c", self._words(self._test(), only_redirections=True))
        elif keyword in ("for", "select"):
            self._emit("for", self._loop_head(keyword))
            self._emit("c")
            self._emit(";")
        elif keyword == "case":
            head = self._new()
            self._skip()
            head.words.append(self._word())
            if not (found := _IN.match(self._text, self.end)):
                raise BashSyntaxError("`case` lacks `in`", head.start)
            self.end = found.end()
            self._emit("case", head)
            self._emit("c in")
            self._patterns()
        elif keyword == "function" and (name := _FUNCTION_NAME.match(self._text, self.end)):
            self._function(name)
        elif keyword == "!":
            self.negated ^= {self._size}
        elif keyword == "time":
            self.end += 3 if self._text.startswith(" -p ", self.end) else 0
        else:
            self._emit(keyword)

    def _function(self, name: re.Match[str]) -> None:
        self._emit("c()", self._new(name[1]))
        self.end = name.end()
        self._skip(lines=True)

    def _word(self, mode: str = "word") -> ShellWord:
        word, end = self._scanner.word(self.end, mode)
        if end == self.end:
            found = self._text[end : end + 1]
            raise BashSyntaxError(f"unexpected {found!r}" if found else "unexpected end", end - 1)
        self.end = end
        return word

    def _words(self, command: Simple, *, only_redirections: bool = False) -> Simple:
        text = self._text
        while True:
            self._skip()
            if command.words and PLACEHOLDER_WORD.match(text, self.end):
                command.words.append(self._word())
            elif found := _REDIRECTION.match(text, self.end):
                self.end = found.end()
                self._skip()
                command.redirections.append(Redirection(found[1], found[2], self._word(), []))
                if found[2] in ("<<", "<<-"):
                    self._documents.append(command.redirections[-1])
            elif only_redirections or self.end >= len(text) or _OPERATOR.match(text, self.end):
                return command
            else:
                command.words.append(self._word())

    def _arithmetic(self) -> bool:
        command = self._new("((")
        parts, end = self._scanner.parts(self.end + 2, "inner", ")")
        if not self._text.startswith("))", end):
            return False  # It is a subshell in a subshell.
        command.words.append(ShellWord(parts, self._text[self.end : end], None))
        self.end = end + 2
        self._emit("c", self._words(command, only_redirections=True))
        return True

    def _test(self) -> Simple:
        command = self._new("[[")
        while True:
            self._skip(lines=True)
            is_regex = bool(command.words) and command.words[-1].text == "=~"
            if self._text.startswith("]]", self.end):
                self.end += 2
                return command
            if not is_regex and (operator := _TEST_OPERATOR.match(self._text, self.end)):
                command.words.append(ShellWord((), operator[0], None))
                self.end = operator.end()
            else:
                command.words.append(self._word("regex" if is_regex else "word"))

    def _loop_head(self, keyword: str) -> Simple:
        self._skip()
        if self._text.startswith("((", self.end):
            head = self._new("((")
            self.end += 1
            for stop in ";;)":
                start = self.end + 1
                parts, self.end = self._scanner.parts(start, "inner", stop)
                head.words.append(ShellWord(parts, self._text[start : self.end], None))
            self.end += 2
        else:
            name = self._word()
            listed = _IN.match(self._text, self.end)
            head = self._new(keyword if listed else "arguments")
            head.words.append(name)
            if listed:
                self.end = listed.end()
                self._words(head)
        self._skip()
        self.end += self._text.startswith(";", self.end)
        self._skip(lines=True)
        return head

    def _patterns(self) -> None:
        self._skip(lines=True)
        keyword = _KEYWORD.match(self._text, self.end)
        if keyword and keyword[0] == "esac":
            return
        patterns = self._new()
        self.end += self._text.startswith("(", self.end)
        while True:
            self._skip()
            patterns.words.append(self._word())
            self._skip()
            self.end += 1
            if self._text[self.end - 1 : self.end] != "|":
                break
        if self._text[self.end - 1 : self.end] != ")":
            raise BashSyntaxError("a pattern of `case` lacks its )", patterns.start)
        self._emit("c)", patterns)

    def _read_documents(self) -> None:
        while self._documents:
            redirection = self._documents.pop(0)
            marker = re.sub(r"""["'\\]""", "", redirection.target.text)
            indent = r"\t*" if redirection.operator == "<<-" else ""
            last = re.compile(rf"^{indent}{re.escape(marker)}(?:\n|\Z|(?=\)))", re.MULTILINE)
            found = last.search(self._text, self.end)
            end, after = found.span() if found else (len(self._text), len(self._text))
            body: Value = self.passage.part(self.end, end)
            if indent:
                lines = re.compile(r"[^\t\n][^\n]*\n?|\n").finditer(self._text, self.end, end)
                body = tuple(piece for line in lines for piece in self.passage.part(*line.span()))
            if marker == redirection.target.text:
                scanner = WordScanner(Passage(body), _nested_outline)
                try:
                    redirection.document.append(scanner.parts(0, "document", "", True)[0])
                except BashSyntaxError:  # Often a block of prose, set aside with `: <<END`.
                    redirection.document.append(())
            else:
                redirection.document.append((Text(body, True),))
            if not found:
                self._refuse_padded_marker(marker)
            self.end = after

    def _refuse_padded_marker(self, marker: str) -> None:
        """Name the line that was meant to end a here-document, which takes the rest instead."""
        padded = re.compile(rf"^[^\S\n]*{re.escape(marker)}[^\S\n]*$", re.MULTILINE)
        if found := padded.search(self._text, self.end):
            problem = f"{marker} has spaces beside it, so it does not end its here-document"
            raise BashSyntaxError(problem, found.start())


def outline_of(passage: Passage) -> Outline:
    return Outline(WordScanner(passage, _nested_outline))


def _nested_outline(scanner: WordScanner, start: int, nested: bool) -> tuple[Outline, int]:
    outline = Outline(scanner, start, nested)
    return outline, outline.end

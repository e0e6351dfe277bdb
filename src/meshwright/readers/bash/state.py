"""What a shell holds at one point of a script, and how two possible states are joined."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from meshwright.base.similar import shared_length
from meshwright.readers.values import (
    Unknown,
    Value,
    any_words,
    identity,
    joined,
    literal,
    may_split,
    part,
    shown,
    text_of,
    unknown_value,
)

if TYPE_CHECKING:
    from meshwright.readers.bash.syntax import Statement

MAX_OPTIONS = 16

Status = int | Unknown
"""A command's exit status."""
Items = Mapping[int | str, Value]


class ShellVariable(NamedTuple):
    """A scalar is an array with the single index 0, as in bash."""

    items: Items
    attributes: str = ""
    """The letters of `declare`: `a` and `A` for arrays, `x` for exported, and so on."""

    @property
    def is_array(self) -> bool:
        return "a" in self.attributes or "A" in self.attributes

    def elements(self) -> list[Value]:
        if "A" in self.attributes:
            return list(self.items.values())
        return [self.items[index] for index in sorted(self.items)]


class EitherFunction(NamedTuple):
    """A function that the two branches of an unknown condition define differently."""

    cause: Unknown
    first: "Statement | EitherFunction"
    second: "Statement | EitherFunction"


class State:
    """Everything in it is replaced rather than changed, but for the table of variables."""

    def __init__(self, variables: dict[str, ShellVariable], folder: Value) -> None:
        self.variables = variables
        self.folder = folder
        self.folder_stack: tuple[Value, ...] = ()
        self.name: Value = ()
        self.arguments: tuple[Value, ...] = ()
        self.functions: Mapping[str, Statement | EitherFunction] = {}
        self.files: Mapping[str, Value] = {}
        """What the script has written, by the identity of each path."""
        self.options = ""
        self.status: Status = 0
        self.input: Value | None = None
        """What is left of standard input, if it is known."""
        self.output: Value | None = None
        """What has been printed, if a substitution, a pipe or a file takes it."""

    def copy(self) -> "State":
        other = State.__new__(State)
        other.__dict__.update(self.__dict__)
        other.variables = dict(self.variables)
        return other

    def exported(self) -> dict[str, Value]:
        return {
            name: variable.items[0]
            for name, variable in self.variables.items()
            if "x" in variable.attributes and 0 in variable.items and not variable.is_array
        }

    def join(self, other: "State", cause: Unknown) -> None:
        """Become what is known if the script may as well be in the other state."""
        for name in self.variables.keys() | other.variables.keys():
            mine, theirs = self.variables.get(name), other.variables.get(name)
            if mine is not theirs:
                self.variables[name] = _either_variable(mine, theirs, cause)
        self.arguments = tuple(_either_list(self.arguments, other.arguments, cause))
        self.folder = either(self.folder, other.folder, cause)
        self.functions = {**other.functions, **self.functions} | {
            name: EitherFunction(cause, body, other.functions[name])
            for name, body in self.functions.items()
            if other.functions.get(name, body) is not body
        }
        if self.files is not other.files:
            # A file that only one branch writes, as rank 0's does, is there for the job.
            both = self.files.keys() & other.files.keys()
            differing = {p for p in both if identity(self.files[p]) != identity(other.files[p])}
            unknown = unknown_value(cause.derived())
            self.files = {**other.files, **self.files, **dict.fromkeys(differing, unknown)}
        if self.input is not other.input:
            self.input = None
        if self.output is not None and other.output is not None:
            self.output = either(self.output, other.output, cause)
        if self.status != other.status:
            self.status = cause


def _either_variable(
    first: ShellVariable | None, second: ShellVariable | None, cause: Unknown
) -> ShellVariable:
    first, second = first or ShellVariable({}), second or ShellVariable({})
    attributes = "".join(sorted({*first.attributes, *second.attributes}))
    if "a" in attributes:
        elements = _either_list(first.elements(), second.elements(), cause)
        return ShellVariable(dict(enumerate(elements)), attributes)
    keys = dict.fromkeys([*first.items, *second.items])
    items = {k: either(first.items.get(k, ()), second.items.get(k, ()), cause) for k in keys}
    return ShellVariable(items, attributes)


def _either_list(first: Sequence[Value], second: Sequence[Value], cause: Unknown) -> list[Value]:
    if first is second:
        return list(first)
    mine, theirs = [identity(value) for value in first], [identity(value) for value in second]
    if mine == theirs:
        return list(first)
    if len(mine) == len(theirs) and not any(map(may_split, [*first, *second])):
        return [either(a, b, cause) for a, b in zip(first, second, strict=True)]
    head = shared_length(mine, theirs)
    tail = shared_length(mine[head:][::-1], theirs[head:][::-1])
    if head and mine[head - 1].startswith("-") and max(head, 1) < min(len(mine), len(theirs)):
        head -= 1  # The flag belongs with its values, which differ.
    middles = [joined(values[head : len(values) - tail]) for values in (first, second)]
    middle = _choice(middles[0], middles[1], cause, one_word=False)
    return [*first[:head], middle, *first[len(first) - tail :]]


def either(first: Value, second: Value, cause: Unknown) -> Value:
    """Return what is known of a value that is one of two. Words that both begin with are kept."""
    if first is second or identity(first) == identity(second):
        return first
    mine, theirs = text_of(first), text_of(second)
    head = shared_length(mine, theirs)
    while head and not all(_is_boundary(text, head) for text in (mine, theirs)):
        head -= 1
    if identity(part(first, 0, head)) != identity(part(second, 0, head)):
        head = 0
    rests = [part(first, head), part(second, head)]
    texts = [text_of(rest) for rest in rests if rest]
    before = literal(texts[0][0]) if texts and all(text[:1].isspace() for text in texts) else ()
    after = literal(texts[0][-1]) if texts and all(text[-1:].isspace() for text in texts) else ()
    one_word = all(len(text_of(rest).split()) == 1 and not any_words(rest) for rest in rests)
    return part(first, 0, head) + before + _choice(rests[0], rests[1], cause, one_word) + after


def _is_boundary(text: str, offset: int) -> bool:
    return offset == len(text) or text[offset].isspace() or text[offset - 1].isspace()


def _choice(first: Value, second: Value, cause: Unknown, one_word: bool) -> Value:
    options = tuple(dict.fromkeys(text.strip() for text in [*_options(first), *_options(second)]))
    unknown = cause.derived(one_word=one_word)
    if len(options) > MAX_OPTIONS:  # Keep every word that may be there, if not the combinations.
        words = dict.fromkeys(word for option in options for word in option.split())
        options = ("", " ".join(words))
    return unknown_value(unknown._replace(options=options))


def _options(value: Value) -> list[str]:
    texts = [""]
    for piece in value:
        choices = piece.unknown.options if piece.unknown else ()
        if len(texts) * len(choices) > MAX_OPTIONS:
            choices = (" ".join(choices),)
        texts = [text + choice for text in texts for choice in choices or [shown((piece,))]]
    return texts

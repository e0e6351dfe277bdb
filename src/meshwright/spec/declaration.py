"""How an option is declared: as one dataclass field, from which its flag and keys follow."""

from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from meshwright.base.errors import InputError, nearest
from meshwright.base.json_types import field_type

Kind = Literal["generate", "inference", "train"]


class JobError(InputError):
    """An invalid job. `key` is the offending recipe key, such as `("batch", "seq_len")`."""

    def __init__(self, key: tuple[str, ...], message: str, *, remedy: str = "") -> None:
        super().__init__(message, remedy=remedy)
        self.key = key


class Option(NamedTuple):
    """An option's declaration. Each field after `help` is also a keyword of `option()`."""

    name: str
    type: Any
    default: Any
    help: str
    least: float = 1
    most: float = 10**9
    below: float | None = None
    """An exclusive upper bound, which replaces the inclusive `most`."""
    choices: Sequence[str] = ()
    """Taken from the type, if that is a `Literal`."""
    kinds: Sequence[Kind] = get_args(Kind)
    """The calls that it applies to. The others keep the default."""
    trained_models_only: bool = False
    """Whether calls on frozen models, such as the reference, keep the default."""
    flags: Sequence[str] | None = None
    """Its command-line flags. By default there is one, `--its-name`."""
    column: bool = True
    """For an option of a call, whether a table of runs has a column for it."""
    exported: bool = True
    """False for a fact about the job that only the estimate uses, and no engine is told."""
    searched: Mapping[Kind, Sequence[Any]] = {}
    """For a key of a layout, the values that a search tries, by kind of call."""
    numerics: Sequence[Any] = ()
    """The values that change what is learned, and so are never chosen for the user."""

    @property
    def value_type(self) -> Any:
        """The type of one value, whether or not the field is optional or holds several."""
        kind = self.type
        while get_args(kind) and get_origin(kind) is not Literal:
            kind = get_args(kind)[0]
        return kind

    @property
    def flag_names(self) -> Sequence[str]:
        return (f"--{self.name.replace('_', '-')}",) if self.flags is None else self.flags

    def check(self, value: Any, *section: str) -> None:
        """Raise JobError for a value that is out of bounds, or is none of the choices."""
        key = (*section, self.name)
        if isinstance(value, tuple | list):
            for each in value:
                self.check(each, *section)
        elif value is None or self.value_type is bool:
            return
        elif self.choices and value not in self.choices:
            remedy = nearest(str(value), self.choices)
            raise JobError(key, f"unknown {self.name} {value!r}", remedy=remedy)
        elif self.value_type in (int, float):
            too_large = value >= self.below if self.below else value > self.most
            if too_large or not value >= self.least:
                upper = f"less than {self.below}" if self.below else f"at most {self.most:,}"
                remedy = f"It must be at least {self.least} and {upper}."
                raise JobError(key, f"{self.name} is {value}", remedy=remedy)


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a dataclass field as an option. `Option` lists the details that may follow."""
    return field(default=default, metadata={"help": help, **details})


@cache
def options_of(owner: type) -> tuple[Option, ...]:
    """Return the options that a dataclass declares, its positional ones first."""
    declared = sorted((f for f in fields(owner) if f.metadata), key=lambda f: bool(f.kw_only))
    found = [Option(f.name, field_type(owner, f.type), f.default, **f.metadata) for f in declared]
    return tuple(each._replace(choices=each.choices or get_args(each.value_type)) for each in found)


def check_options(values: object, section: str) -> None:
    """Raise JobError for the first bad option of a dataclass that stands for a recipe's section."""
    owner: type = type(values)
    for each in options_of(owner):
        each.check(getattr(values, each.name), section)


def values_of(owner: type, source: object) -> dict[str, Any]:
    """Return what `source` holds for each option that `owner` declares."""
    return {name: getattr(source, name) for name in _names_of(owner)}


@cache
def _names_of(owner: type) -> tuple[str, ...]:
    return tuple(each.name for each in options_of(owner))

"""All the settings of a user's job under their canonical names, each with where it is written."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from meshwright.base.errors import InputError, nearest
from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.reading.arguments import typed_value
from meshwright.engines.reading.facts import JOB_KEYS, PIN_KEYS
from meshwright.engines.shared.syntax import Values, flattened, shown
from meshwright.readers.commands import ProgramStart
from meshwright.readers.configs import Config
from meshwright.readers.settings import Setting
from meshwright.spec.declaration import JobError

if TYPE_CHECKING:
    from meshwright.readers.editing import Change

_TAKES_A_VALUE = re.compile(
    r"(size|len|length|layers|heads|groups|steps|rank|_r|path|degree|nodes|node|gpus?|experts|topk"
    r"|granularity|method|type|format|model|name|config|file|stage|prompt|engine|rollout|backend"
    r"|checkpoint|estimator|coef|beta|generations|deepspeed|fsdp|processes|machines|freq|layout|load"
    r"|channels|dim|recipe|dtype|modules|optimizer|strategy|static|requests|pattern|impl)$|num[-_]"
)
_TYPESET_FLAG = re.compile(r"[\u2013\u2014]-?([a-z][\w.-]*)(?==|\Z)")
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d{0,8})(_\d{1,9}){0,5}")


class SettingSource(NamedTuple):
    """A setting as the user wrote it, and the command, wrapper or config that holds it."""

    setting: Setting
    holder: Any = None
    """None for what cannot be edited, such as a setting that a log prints."""

    @property
    def place(self) -> str:
        setting = self.setting
        return f"{setting.file}:{setting.line}" if setting.file else "the command line"

    @property
    def text(self) -> str:
        """The setting and its value, and the variable that the value comes from."""
        setting = self.setting
        is_flag = setting.name.startswith("-")
        value = "" if setting.value is True and is_flag else shown(setting.value)
        value = setting.text if setting.words else value
        joiner = " " if is_flag else "="
        variable = f" (${setting.variable})" if setting.variable not in ("", setting.name) else ""
        return f"{setting.name}{joiner}{value}".rstrip() + variable

    def error(self, message: str, remedy: str = "") -> InputError:
        return InputError(
            message, file=self.setting.file, line=self.setting.line or None, remedy=remedy
        )

    def unknown_error(self, flag: str) -> InputError:
        """Return the error for a value that the estimate needs and only running could give."""
        unknown = self.setting.unknown
        if unknown is None:
            return self.error(f"{self.text} cannot be estimated", f"Give {flag}.")
        verb = "whether it is given" if self.setting.doubtful else "its value"
        setter = (
            f"Set {unknown.variable}, or give" if unknown.unset and unknown.variable else "Give"
        )
        message = (
            f"the estimate needs {self.setting.name}, and {verb} is not known: {unknown.cause}"
        )
        return InputError(
            message,
            file=unknown.file or self.setting.file,
            line=unknown.line or self.setting.line or None,
            remedy=f"{setter} {flag}.",
        )


class SettingSheet:
    """The settings of one job, and what its importer has found out about them."""

    def __init__(
        self,
        entry: JobEntry,
        key: Callable[[str], str],
        overrides: Sequence[Setting] = (),
        changes: Sequence["Change"] = (),
    ) -> None:
        self.entry, self.key, self._changes = entry, key, changes
        self.overrides = overrides
        """The settings that the user gives us, which go on top of the job's arguments."""
        self.replaced: set[str] = set()
        """The job's own settings that overrides replace."""
        self.values: Values = {}
        self.unknown: dict[str, SettingSource] = {}
        """The settings whose value only running could give. They are not in `values`."""
        self.sources: dict[str, tuple[SettingSource, ...]] = {}
        self.holders: list[Any] = []
        """The configs, wrappers and command that were loaded, in that order."""
        self.used: set[str] = set()
        """The names that the importer has asked for."""
        self.facts: dict[str, tuple[Any, tuple[str, ...]]] = {}
        """Quantities of the training call that no row of the table gives, with their settings."""
        self.lacking: dict[str, SettingSource] = {}
        """Those of such quantities that depend on an unknown setting."""
        self.assumed: dict[str, str] = {}
        """Sentences on what was assumed, by the fact or the setting that they concern."""
        self.flow = ""
        """The job's flow, where the table cannot tell it."""
        self.reported: Values = {}
        """Facts that the engine's users know under another value than the cost model does."""
        self.faults: list[InputError] = []
        """Why the engine would not start."""

    def load(self, holder: Any, settings: Iterable[Setting], prefix: str = "") -> None:
        """Add settings, in place of earlier ones of the same names."""
        if holder and holder not in self.holders:
            self.holders.append(holder)
        is_typed = isinstance(holder, Config)
        for setting in self._changed(holder, settings):
            name, source = self.key(prefix + setting.key), SettingSource(setting, holder)
            value = setting.value if is_typed else _typed(setting.value)
            if setting.unknown and setting.unknown.unset and is_bare_switch(setting):
                value = True
            elif setting.unknown:
                self.drop(name)
                self.unknown[name], self.sources[name] = source, (source,)
                continue
            if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value):
                value = int(value)
            if value is None and name in self and name != prefix + setting.key:
                continue  # An older name that was left empty must not blank today's.
            inner = flattened(value) if isinstance(value, dict) else {}
            named = {self.key(f"{name}.{key}"): each for key, each in inner.items()}
            for each_name, each in (named or {name: value}).items():
                self.unknown.pop(each_name, None)
                self.values[each_name], self.sources[each_name] = each, (source,)

    def _changed(self, holder: Any, settings: Iterable[Setting]) -> list[Setting]:
        settings = list(settings)
        for change in self._changes:
            if change.target is holder:
                from meshwright.readers.editing import REMOVED

                name = change.name.lstrip("+")
                old = [each for each in settings if each.name == name] or [Setting(name, None)]
                settings = [each for each in settings if each.name != name]
                if change.value is not REMOVED:
                    settings.append(old[-1]._replace(value=change.value, unknown=None, words=()))
        return settings

    def load_config(self, config: Config, prefix: str = "") -> None:
        self.load(config, config.settings.values(), prefix)

    def load_entry(self) -> None:
        """Add the entry's config, and on top of it its arguments."""
        entry = self.entry
        if entry.config:
            self.load_config(entry.config)
        self.load_arguments()

    def load_arguments(self) -> None:
        if command := self.entry.command:
            _refuse_typeset_dashes(command)
            self.load(command, command.settings)
        self.load(None, self.entry.printed)
        for name in (self.key(setting.key) for setting in self.overrides):
            if any(each.setting not in self.overrides for each in self.sources.get(name, ())):
                self.replaced.add(name)
        self.load(None, self.overrides)

    def named_config(self, name: str) -> Config | None:
        """Return the file that a setting names, if it is there."""
        entry = self.entry
        if not (entry.reading and name in self.sources):
            return None
        return entry.reading.config(self.sources[name][0].setting, entry.command)

    def __contains__(self, name: str) -> bool:
        return name in self.unknown or self.values.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        """Return a setting's value. One that is absent, null or unknown has the default."""
        self.used.add(name)
        value = self.values.get(name)
        return default if value is None else value

    def need(self, name: str, flag: str, default: Any = None) -> Any:
        """Return a setting's value. If it is unknown, the error names the flag to give."""
        if name in self.unknown:
            raise self.unknown[name].unknown_error(flag)
        return self.get(name, default)

    def count(self, name: str, flag: str, default: int = 0) -> int:
        """Return a setting that must be a whole number."""
        value = self.need(name, flag, default)
        if isinstance(value, bool) or not isinstance(value, int) or abs(value) >= 2**31:
            raise self.error(name, f"{self.written(name)} is no usable whole number")
        return value

    def text(self, name: str) -> str:
        """Return what is known of a setting's text, such as the last part of a path."""
        if name in self.unknown:
            return self.unknown[name].setting.text
        return str(self.get(name, ""))

    def check_word(self, name: str, choices: Sequence[str], otherwise: str = "") -> None:
        """Bring a setting's word to the case of `choices`, and refuse any other word.

        Where forks add their own words, `otherwise` says what such a word is priced as.
        """
        word = self.get(name)
        if not (word and isinstance(word, str)) or word in choices:
            return
        if same := [choice for choice in choices if choice.lower() == word.strip().lower()]:
            self.put(name, same[0], name)
        elif otherwise:
            self.ignore(name, f"is not known, and is priced as {otherwise}.")
        else:
            raise self._unusable([name], nearest(word, choices))

    def first(self, *names: str) -> str:
        """Return the first of the names that has a value, or else the first of all."""
        return next((name for name in names if name in self), names[0])

    def drop(self, *names: str) -> None:
        for name in names:
            self.values.pop(name, None)
            self.unknown.pop(name, None)

    def put(self, name: str, value: Any, *origins: str) -> None:
        """Give a setting a value, which follows from the settings `origins`."""
        sources = self.sources_of(origins)
        self.drop(name)
        self.values[name], self.sources[name] = value, sources

    def default(self, name: str, value: Any) -> None:
        if name not in self:
            self.put(name, value)

    def rename(self, name: str, *older_names: str) -> None:
        """Give an absent setting the value that it has under one of its older names."""
        if name not in self:
            self.derive(name, lambda value: value, self.first(*older_names))

    def derive(self, name: str, formula: Callable[..., Any], *origins: str) -> None:
        """Work out a setting from others, if any of them is given. A result of None is ignored."""
        if source := self._first_unknown(origins):
            sources = self.sources_of(origins)
            self.drop(name)
            self.unknown[name], self.sources[name] = source, sources
        elif any(origin in self for origin in origins):
            value = self._evaluate(formula, origins)
            if value is not None:
                self.put(name, value, *origins)

    def state(self, quantity: str, formula: Callable[..., Any], *origins: str) -> None:
        """Work out a quantity such as `layout.zero` from settings. A result of None is ignored."""
        if source := self._first_unknown(origins):
            self.lacking[quantity] = source
        elif (value := self._evaluate(formula, origins)) is not None:
            self._check(quantity, value, origins)
            self.facts[quantity] = value, origins

    def fact(self, quantity: str) -> Any:
        """Return the value that `state` has given a quantity, or None."""
        return self.facts[quantity][0] if quantity in self.facts else None

    def _check(self, quantity: str, value: Any, origins: Sequence[str]) -> None:
        option = PIN_KEYS.get(quantity) or JOB_KEYS.get(quantity.removeprefix("call."))
        is_count = option is None or option.value_type is int
        least = option.least if option else 1
        if is_count and not (type(value) is int and least <= value < 2**31):
            raise self._unusable(origins)
        try:
            if option:
                option.check(value)
        except JobError as error:
            raise self._unusable(origins, error.remedy) from None

    def _unusable(self, origins: Sequence[str], remedy: str = "") -> InputError:
        written = " with ".join(self.written(name) for name in origins if name in self)
        return self.error(self.first(*origins, ""), f"{written} cannot be estimated", remedy)

    def _first_unknown(self, names: Sequence[str]) -> SettingSource | None:
        self.used.update(names)
        return next((self.unknown[name] for name in names if name in self.unknown), None)

    def _evaluate(self, formula: Callable[..., Any], origins: Sequence[str]) -> Any:
        try:
            return formula(*map(self.get, origins))
        except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError):
            raise self._unusable(origins) from None

    def sources_of(self, names: Iterable[str]) -> tuple[SettingSource, ...]:
        found = (each for name in names if name in self for each in self.sources.get(name, ()))
        return tuple({id(source): source for source in found}.values())

    def written(self, name: str) -> str:
        """Return a setting in the user's own words."""
        sources = self.sources.get(name)
        return sources[0].text if sources else f"{name} {shown(self.values.get(name))}"

    def error(self, name: str, message: str, remedy: str = "") -> InputError:
        """Return an error that points at a setting's line."""
        sources = self.sources.get(name)
        return (sources[0] if sources else self.entry).error(message, remedy)

    def ignore(self, name: str, why: str) -> None:
        """Note that the estimate leaves out a setting that matters to time or memory."""
        self.used.add(name)
        places = "".join(f" ({source.place})" for source in self.sources.get(name, ())[:1])
        self.assumed[name] = f"{self.written(name)}{places} {why}"


def _refuse_typeset_dashes(command: ProgramStart) -> None:
    """Refuse a flag whose hyphens a blog or a word processor has turned into a dash."""
    for word in command.arguments:
        if found := _TYPESET_FLAG.match(word.text):
            message = f"{found[0]} begins with a dash, where a flag has hyphens"
            raise InputError(message, file=word.file, line=word.line, remedy=f"Type --{found[1]}.")


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_typed, value)]
    return typed_value(value) if isinstance(value, str) else value


def is_bare_switch(setting: Setting) -> bool:
    """Return whether a flag's name suggests no value, so the unknown word after it is not one."""
    is_one_word = not setting.doubtful and len(setting.text) <= 1
    return is_one_word and setting.name.startswith("-") and not _TAKES_A_VALUE.search(setting.name)

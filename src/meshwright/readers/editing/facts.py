"""Everything that a reading says, in a form in which two readings can be compared."""

from collections.abc import Iterable, Sequence

from meshwright.readers.commands import Wrapper
from meshwright.readers.configs import Config
from meshwright.readers.editing.arguments import given_words
from meshwright.readers.files import CONFIG_FORMATS
from meshwright.readers.reading import Reading
from meshwright.readers.settings import Setting
from meshwright.readers.values import UNKNOWN, Value, Word, text_of

Owner = tuple[str, int]
"""A kind, such as `command`, `wrapper` or `config`, and a number among those of that kind."""
Facts = dict[tuple[Owner, str], object]


def wrappers_of(reading: Reading) -> list[Wrapper]:
    return list({id(each): each for c in reading.commands for each in c.wrappers}.values())


def _text(value: Value) -> str:
    return "".join(f"{p.text}{p.unknown.options or ''}" if p.unknown else p.text for p in value)


def _texts(words: Iterable[Word]) -> tuple[str, ...]:
    return tuple(_text(word.value) for word in words)


def argument_facts(settings: Sequence[Setting]) -> dict[str, list[tuple[str, ...]]]:
    """Return the words of each setting, for each time that it is given."""
    facts: dict[str, list[tuple[str, ...]]] = {}
    for setting in settings:
        mark = ("in some branch",) if setting.doubtful else ()
        facts.setdefault(setting.name, []).append(_texts(given_words(setting)) + mark)
    return facts


def facts_of(reading: Reading, configs: Sequence[Config | None]) -> Facts:
    """Return each command's arguments and environment, each config's keys, and files written."""
    owners: dict[Owner, dict[str, object]] = {}
    texts = {config.passage.text for config in configs if config}
    inline = {(text,) for text in texts}
    for index, command in enumerate(reading.commands):
        owners["program", index] = {"": _texts([command.words[0], *command.positional])}
        arguments = argument_facts(command.settings).items()
        owners["command", index] = {name: all for name, all in arguments if all[-1] not in inline}
        owners["env", index] = {name: _text(value) for name, value in command.env.raw.items()}
    for index, wrapper in enumerate(wrappers_of(reading)):
        owners["wrapper", index] = {"": wrapper.name, **argument_facts(wrapper.settings)}
    for index, config in enumerate(configs):
        entries = config.entries.items() if config else ()
        owners["config", index] = {name: repr(e.value) for name, e in entries if not e.table}
    owners["directives", 0] = {**argument_facts(reading.directives)}
    owners["end", 0] = {"stopped": reading.stopped is not None, "gaps": len(reading.gaps)}
    for index, (path, content) in enumerate(reading.written.items()):
        is_unread = path.endswith(tuple(CONFIG_FORMATS)) and text_of(content) not in texts
        name = "" if UNKNOWN in path else path  # An unknown's identity holds its line.
        owners["file", index] = {name: _text(content) if is_unread else ""}
    return {(owner, name): x for owner, named in owners.items() for name, x in named.items()}

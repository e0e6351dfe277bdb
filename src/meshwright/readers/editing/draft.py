"""A job's files with some edits made, and what they then read as."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.readers.configs import Config
from meshwright.readers.editing.changes import Splice
from meshwright.readers.editing.facts import Facts, facts_of
from meshwright.readers.files import Files, Reference, absolute
from meshwright.readers.reading import Reading
from meshwright.readers.values import Source, text_of

_Step = tuple[Path | None, int, int, str]
"""A splice, by the absolute path of its source."""


def path_of(source: Source) -> Path | None:
    return source.path and absolute(source.path)


class EditedText:
    """`steps` are the splices so far, each in the offsets of the text that those before it left."""

    def __init__(
        self,
        original: Reading,
        steps: tuple[_Step, ...] = (),
        moved: Mapping[Path | None, Path] | None = None,
    ) -> None:
        self.original, self.steps = original, steps
        self.texts: dict[Path | None, str] = {}
        """The new text of each file that is edited."""
        for path, start, end, new in steps:
            old = self.texts[path] if path in self.texts else self._first_text(path)
            self.texts[path] = old[:start] + new + old[end:]
        self.reading = self._read(moved or {}) if steps or moved else original

    def _first_text(self, path: Path | None) -> str:
        return (self.original.files.sources[path] if path else self.original.source).text

    def _read(self, moved: Mapping[Path | None, Path]) -> Reading:
        entry = path_of(self.original.source)
        texts = {path: self._first_text(path) for path in (entry, *moved)} | self.texts
        files = Files({to: text for path, text in texts.items() if (to := moved.get(path, path))})
        files.moved = {path: to for path, to in moved.items() if path}
        path = moved.get(entry, self.original.path)
        source = files.load(path) if path else Source(None, texts[None])
        return Reading(source, files, self.original.caller)

    @cached_property
    def configs(self) -> list[Config | None]:
        """The configs that were opened in the original, in the same order."""
        if self.reading is self.original:
            return [*self.original.opened]
        return [find(self.reading) for find in self.original.opened.values()]

    @cached_property
    def references(self) -> list[Reference]:
        """Every word that names another file of the job, as it now stands."""
        if self.reading is not self.original:
            # A config is read only when asked for, so the same settings are asked again.
            names = {text_of(each.word.value): each for each in self.original.files.references}
            settings = [s for config in self.configs if config for s in config.settings.values()]
            words = [word for setting in settings for word in setting.words]
            for command in self.reading.commands:
                words += command.positional
                for each in (command.settings, *(w.settings for w in command.wrappers)):
                    words += [word for setting in each for word in setting.words]
            for word in words:
                if reference := names.get(text_of(word.value)):
                    self.reading.files.references.append(reference._replace(word=word))
        return list(dict.fromkeys(self.reading.files.references))

    @cached_property
    def facts(self) -> Facts:
        return facts_of(self.reading, self.configs)

    def spliced(
        self, splices: Iterable[Splice], moved: Mapping[Path | None, Path] | None = None
    ) -> "EditedText | None":
        """Return the draft with more edits, or None if it can then no longer be read."""
        unique = {(path_of(s.source), s.start, s.end, s.text) for s in splices}
        steps = sorted(unique, key=lambda step: step[1:], reverse=True)
        with suppress(InputError, LookupError):
            draft = EditedText(self.original, (*self.steps, *steps), moved)
            return draft if draft.facts else None
        return None

    def first_line(self, splice: Splice) -> int:
        """Return the line of the original file at which a further splice would begin."""
        path, old = path_of(splice.source), splice.source.text[splice.start : splice.end]
        offset = splice.start + (len(old) - len(old.lstrip(" \t\\\n,")) if not splice.text else 0)
        for edited, start, end, new in reversed(self.steps):
            if edited == path and offset > start:
                offset = max(start, offset - len(new) + end - start)
        return self._first_text(path).count("\n", 0, offset) + 1

    def stored_text(self, path: Path | None) -> str:
        """Return a file's new text with the byte-order mark and the line ends of the original."""
        text = self._first_text(path)
        if path and path.is_file():
            stored = path.read_bytes().decode(errors="replace")
            if re.sub("\r\n?", "\n", stored.removeprefix("\ufeff")) != text:
                raise InputError("it has changed since it was read", file=path, remedy="Try again.")
            text = stored
        mark, text = text[: text.startswith("\ufeff")], text.removeprefix("\ufeff")
        for edited, start, end, new in self.steps:
            if edited == path:
                pairs = [found.start() - n for n, found in enumerate(re.finditer("\r\n", text))]
                start, end = start + bisect_left(pairs, start), end + bisect_left(pairs, end)
                line_end = re.search("\r\n?|\n", text[start:]) or re.search("\r\n?|\n", text)
                new = new.replace("\n", line_end[0] if line_end else "\n")
                text = text[:start] + new + text[end:]
        return mark + text

"""Finding, for each change, an edit after which the job reads as before but for that change."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from meshwright.base.errors import InputError
from meshwright.readers.commands import ProgramStart, Wrapper
from meshwright.readers.configs import Config
from meshwright.readers.editing import arguments, keys
from meshwright.readers.editing.changes import REMOVED, Attempt, Change, Edit, described
from meshwright.readers.editing.copies import write_copies
from meshwright.readers.editing.draft import EditedText
from meshwright.readers.editing.facts import Facts, Owner, argument_facts, wrappers_of
from meshwright.readers.reading import Reading
from meshwright.readers.settings import Setting, last_of

_MAX_ATTEMPTS = 60
_NAME_LENGTHS = {"accelerate": 2, "ray job submit": 3}


class _Goal(NamedTuple):
    """A change, with what is to be true of its owner afterwards. None means that it is absent."""

    change: Change
    owner: Owner
    name: str
    wanted: tuple[str, ...] | str | None
    old: Setting | None

    def is_met(self, facts: Facts) -> bool:
        fact = facts.get((self.owner, self.name))
        return (fact[-1] if isinstance(fact, list) else fact) == self.wanted


class EditedCopy:
    """A job with some settings changed. Nothing is stored until `write` is called."""

    def __init__(self, draft: EditedText, edits: list[Edit]) -> None:
        self._draft = draft
        self.edits = edits

    @property
    def text(self) -> str:
        """The new text of the script, command or config that was read."""
        return self._draft.reading.source.text

    def write(self, destination: Path | str) -> list[Path]:
        """Store the copy, with a copy of each other file that changed, and return the paths."""
        return write_copies(self._draft, Path(destination))


def edit(reading: Reading, changes: Sequence[Change]) -> EditedCopy:
    """Make each change where its value is defined, unless something else depends on that place."""
    goals = [goal for change in changes for goal in _goals(reading, change)]
    return _Search(reading, goals).run()


def _goals(reading: Reading, change: Change) -> Iterator[_Goal]:
    target, name, value = change
    if isinstance(target, Config):
        value = list(value) if isinstance(value, tuple) else value
        owner = "config", [*reading.opened].index(target)
        yield _Goal(
            change, owner, name, None if value is REMOVED else repr(value), target.get(name)
        )
        return
    old = target.get(name.lstrip("+"))
    wanted = arguments.wanted_texts(name, value, old)
    name = old.name if old else name.lstrip("+")
    # A script may start one job from several branches, such as one for rank 0 and one for the rest.
    if isinstance(target, ProgramStart):
        for index in _twins(reading, target):
            yield _Goal(change, ("command", index), name, wanted, old)
        return
    command = next(c for c in reading.commands if any(each is target for each in c.wrappers))
    twins = [each for i in _twins(reading, command) for each in reading.commands[i].wrappers]
    for index, wrapper in enumerate(wrappers_of(reading)):
        if wrapper.name == target.name and any(wrapper is twin for twin in twins):
            yield _Goal(change, ("wrapper", index), name, wanted, old)


def _twins(reading: Reading, command: ProgramStart) -> list[int]:
    facts = argument_facts(command.settings)
    return [
        index
        for index, other in enumerate(reading.commands)
        if other.program == command.program and argument_facts(other.settings) == facts
    ]


class _Search:
    def __init__(self, reading: Reading, goals: list[_Goal]) -> None:
        self._draft, self._goals = EditedText(reading), goals
        self._before = self._draft.facts
        self._edits: list[Edit] = []
        self._keys = {(goal.owner, goal.name) for goal in goals}
        self._defining = {
            use.variable
            for goal in goals
            for word in (filter(None, [goal.old.label, *goal.old.words]) if goal.old else ())
            for piece in word.value
            for use in piece.uses
        }
        """The variables through which the old values came."""

    def run(self) -> EditedCopy:
        needed = [goal for goal in self._goals if not goal.is_met(self._before)]
        # Two definitions may be right only together, as a micro-batch and its accumulation are.
        together = [(g, next(self._attempts(g), [])) for g in needed if g.old and g.wanted]
        if together[1:] and all(attempt for _, attempt in together):
            self._try(together)
        for goal in needed:
            while not goal.is_met(self._draft.facts):
                attempts = islice(self._attempts(goal), _MAX_ATTEMPTS)
                if not any(self._try([(goal, attempt)]) for attempt in attempts):
                    raise self._refusal(goal)
        for goal in needed:  # One variable may have made several changes at once.
            if not any(each.change is goal.change for each in self._edits):
                place = (goal.old.file, goal.old.line) if goal.old else None
                same = [each for each in self._edits if (each.file, each.line) == place]
                self._edits.append((same or self._edits)[0]._replace(change=goal.change))
        return EditedCopy(self._draft, self._edits)

    def _attempts(self, goal: _Goal) -> Iterator[Attempt]:
        (kind, index), reading = goal.owner, self._draft.reading
        if kind == "config":
            config = self._draft.configs[index]
            return keys.attempts(config, goal.name, goal.change.value) if config else iter(())
        target: ProgramStart | Wrapper = (
            reading.commands if kind == "command" else wrappers_of(reading)
        )[index]
        last = target.words[-1]
        if isinstance(target, Wrapper):
            own = [word for s in target.settings[-1:] for word in (s.label, *s.words) if word]
            last = own[-1] if own else target.words[_NAME_LENGTHS.get(target.name, 1) - 1]
        wanted = None if isinstance(goal.wanted, str) else goal.wanted
        name = goal.name if last_of(target.settings, [goal.name]) else goal.change.name
        return arguments.attempts(target.settings, last, name, wanted, reading.source)

    def _try(self, attempts: list[tuple[_Goal, Attempt]]) -> bool:
        old = self._draft
        new = old.spliced(splice for _, attempt in attempts for splice in attempt)
        if new is None or not all(self._advances(goal, new.facts) for goal, _ in attempts):
            return False
        if any(not goal.is_met(new.facts) for goal in self._goals if goal.is_met(old.facts)):
            return False
        for key in old.facts.keys() | new.facts.keys():
            if old.facts.get(key) != new.facts.get(key) and not self._may_differ(key, new.facts):
                return False
        for goal, attempt in attempts:
            made = described(goal.change, attempt[0], old.first_line(attempt[0]))
            if made not in self._edits:
                self._edits.append(made)
        self._draft = new
        return True

    def _advances(self, goal: _Goal, facts: Facts) -> bool:
        """Return whether a goal is met, or a flag that is to go is given one time less."""
        old, new = (each.get((goal.owner, goal.name)) for each in (self._draft.facts, facts))
        is_fewer = isinstance(old, list) and isinstance(new, list) and len(new) < len(old)
        return goal.is_met(facts) or (goal.wanted is None and is_fewer)

    def _may_differ(self, key: tuple[Owner, str], facts: Facts) -> bool:
        (kind, _), name = key
        if key in self._keys:
            return all(self._advances(g, facts) for g in self._goals if (g.owner, g.name) == key)
        if kind == "config":  # A table that gains its first key or loses its last one.
            is_parent = any(o == key[0] and k.startswith(f"{name}.") for o, k in self._keys)
            return is_parent and {facts.get(key), self._draft.facts.get(key)} == {None, "None"}
        if kind != "env":  # A script may copy a config's value into a flag of the same name.
            fact = facts.get(key)
            return kind in ("command", "wrapper") and any(
                goal.owner[0] == "config"
                and goal.name == name.lstrip("-")
                and fact == [(str(goal.change.value),)]
                for goal in self._goals
            )
        # An exported variable may hold the changed value itself, or the whole command line.
        text = f"{self._draft.facts.get(key)} {facts.get(key)}"
        return name in self._defining or any(
            f"{goal.name} " in f"{text} ".replace("=", " ") for goal in self._goals
        )

    def _refusal(self, goal: _Goal) -> InputError:
        target = goal.change.target
        file, line = (target.path, 0) if isinstance(target, Config) else (target.file, target.line)
        file, line = (goal.old.file, goal.old.line) if goal.old else (file, line)
        verb = "remove" if goal.wanted is None else "set"
        message = f"cannot {verb} {goal.name} without changing something else"
        return InputError(message, file=file, line=line or None, remedy="Make this change by hand.")

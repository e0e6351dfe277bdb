"""Storing an edited job under a new name, with copies of the other files that changed."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice, product
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic
from meshwright.readers.editing.changes import Splice, places_of, spellings
from meshwright.readers.editing.draft import EditedText, path_of
from meshwright.readers.files import Files, Reference, absolute
from meshwright.readers.reading import Reading
from meshwright.readers.values import Span, text_of

_Moves = Mapping[Path | None, Path]
_MAX_CHOICES = 16
_ELSEWHERE = "Write the copy into the folder of the original."


def write_copies(draft: EditedText, destination: Path) -> list[Path]:
    """Write a draft. It is first read back as it will lie, and no input is overwritten."""
    sources = _inputs(draft.original)
    if destination.is_dir():
        raise InputError("it is a folder", file=destination, remedy="Name a file for the copy.")
    moves = _moves(draft, absolute(destination))
    for path in moves.values():
        if any(
            path == each or (path.exists() and each.exists() and path.samefile(each))
            for each in sources
        ):
            remedy = "Choose another name for the copy."
            raise InputError("it is one of the job's own files", file=path, remedy=remedy)
    final = _relocated(draft, moves)
    texts = {old: final.stored_text(old) for old in moves}
    for old, new in reversed(moves.items()):  # The script comes last, once what it names is there.
        text = texts[old] if old else f"#!/bin/bash\n{texts[old]}"
        try:
            # The copy holds whatever secrets the original does, so it is no more open.
            write_atomic(new, text, old.stat().st_mode & 0o777 | 0o200 if old else 0o700)
        except OSError as error:
            raise InputError(f"cannot write it: {error.strerror}", file=destination) from None
    return [destination.with_name(new.name) for new in moves.values()]


def _inputs(reading: Reading) -> set[Path]:
    """Return the files that were read, and those that the job's programs are given."""
    paths = set(reading.files.sources)
    for command in reading.commands:
        for word in [*command.words, *(word for each in command.wrappers for word in each.words)]:
            path = absolute(text_of(word.value).rpartition("=")[2], command.folder)
            if reading.files.exists(path):
                paths.add(path)
    return paths


def _references(draft: EditedText) -> list[tuple[Reference, list[Span]]]:
    """Return each reference to another file, with the places that may give its name."""
    found = []
    for reference in draft.references:
        word = reference.word
        spans = [*places_of(word.value)]
        found.append((reference, [*spans, *filter(None, [word.written])]))
    return found


def _moves(draft: EditedText, destination: Path) -> dict[Path | None, Path]:
    """Return the new path of each file that is edited, or that names one which is."""
    moves = {path_of(draft.original.source): destination}
    pending, references = list(draft.texts), _references(draft)
    while pending:
        path = pending.pop(0)
        if path and path not in moves:
            name = f"{destination.stem}.{path.name}"
            while destination.with_name(name) in moves.values():
                name = (
                    f"{destination.stem}.{len(moves)}.{name.removeprefix(destination.stem + '.')}"
                )
            moves[path] = destination.with_name(name)
            namers = [spans[-1].source for each, spans in references if each.path == path and spans]
            if not namers:
                message = "it would have to change, but the job does not name it"
                raise InputError(message, file=path, remedy="Make this change by hand.")
            pending += map(path_of, namers)
    return moves


def _relocated(draft: EditedText, moves: _Moves) -> EditedText:
    """Return the draft with its references to other files right for the copies' places."""
    renamed: dict[str, str] = {}
    choices: list[list[Splice]] = []
    for reference, spans in _references(draft):
        name, owner = text_of(reference.word.value), path_of(spans[-1].source) if spans else None
        if spans and owner in moves and (new := _new_name(reference, moves, owner)) != name:
            renamed[new] = name
            pointers = [_pointer(span, form) for form in spellings(new) for span in spans]
            if tail := _new_tail(reference, moves):
                renamed[text_of(reference.word.value[:-1]) + tail.text] = name
            choices.append([p for p in (tail, *pointers) if p and path_of(p.source) in moves])
    pins = [
        Splice(span.source, span.start, span.end, text)
        for span, text in draft.reading.self_references.items()
        if path_of(span.source) in moves
    ]
    # References of one job are mostly written alike, so the same choice is first tried for all.
    alike = [[each[min(n, len(each) - 1)] for each in choices if each] for n in range(_MAX_CHOICES)]
    for chosen in dict.fromkeys([*map(tuple, alike), *islice(product(*choices), _MAX_CHOICES)]):
        for extra in dict.fromkeys([(), tuple(pin for pin in pins if not _overlaps(pin, chosen))]):
            final = draft.spliced([*chosen, *extra], moves)
            names_original = final and any(each.path in moves for each in final.references)
            if final and not names_original and _reads_alike(draft, final, renamed):
                return final
    destination = next(iter(moves.values()))
    raise InputError("a copy there would not do the same", file=destination, remedy=_ELSEWHERE)


def _new_tail(reference: Reference, moves: _Moves) -> Splice | None:
    """Return a splice that keeps the `$DIR` of `$DIR/name`, if the copy lies under that folder."""
    value = reference.word.value
    at, path = value[-1].at, moves.get(reference.path)
    folder = absolute(text_of(value[:-1]), reference.folder)
    if at and path and value[1:] and value[-1].text[:1] == "/" and path.is_relative_to(folder):
        return Splice(at.source, at.start, at.end, f"/{path.relative_to(folder)}")
    return None


def _new_name(reference: Reference, moves: _Moves, owner: Path | None) -> str:
    """Return the name by which the copy of `owner` finds a file."""
    name, path = text_of(reference.word.value), moves.get(reference.path, reference.path)
    if path == reference.path:
        is_found = Files().find(name, reference.folder, moves[owner])[0] == path
        return name if is_found else str(path)
    is_near = (
        not name.startswith("/")
        and not reference.is_guess
        and path.is_relative_to(reference.folder)
    )
    if not is_near:
        return str(path)
    return ("./" if name.startswith("./") else "") + os.path.relpath(path, reference.folder)


def _pointer(span: Span, name: str) -> Splice:
    """Return a splice that puts a file's name into a word, after any `--flag=` in it."""
    prefix = re.match(r"(?:[-+]*[\w.-]+=)?", span.source.text[span.start : span.end])
    return Splice(span.source, span.start + (prefix.end() if prefix else 0), span.end, name)


def _overlaps(splice: Splice, others: Sequence[Splice]) -> bool:
    return any(
        splice.source is other.source and splice.start < other.end and other.start < splice.end
        for other in others
    )


def _reads_alike(draft: EditedText, final: EditedText, renamed: dict[str, str]) -> bool:
    def restored(fact: object) -> str:
        text = repr(fact)
        for new, old in sorted(renamed.items(), key=lambda pair: -len(pair[0])):
            text = text.replace(repr(new)[1:-1], repr(old)[1:-1])
        return text

    if draft.facts.keys() != final.facts.keys():
        return False
    differing = [key for key, fact in draft.facts.items() if fact != final.facts[key]]
    return all(restored(final.facts[key]) == repr(draft.facts[key]) for key in differing)

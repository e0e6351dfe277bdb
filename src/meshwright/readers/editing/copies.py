"""Storing an edited job under a new name, with copies of the other files that changed."""

import os
import re
from collections.abc import Mapping
from itertools import islice, product
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import write_atomic
from meshwright.readers.editing.changes import Splice, places_of, spellings
from meshwright.readers.editing.draft import Draft, path_of
from meshwright.readers.files import Files, Reference, absolute
from meshwright.readers.reading import Reading
from meshwright.readers.values import Span, text_of

_Moves = Mapping[Path | None, Path]
_MAX_CHOICES = 12
_ELSEWHERE = "Write the copy into the folder of the original."


def write_copies(draft: Draft, destination: Path) -> list[Path]:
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
            paths.update([path] if reading.files.exists(path) else [])
    return paths


def _references(draft: Draft) -> list[tuple[Reference, list[Span]]]:
    """Return each reference to another file, with the places that may give its name."""
    found = []
    for reference in draft.references:
        word = reference.word
        spans = [*places_of(word.value)][::-1]
        found.append((reference, [*spans, *filter(None, [word.written])]))
    return found


def _moves(draft: Draft, destination: Path) -> dict[Path | None, Path]:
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
            namers = [spans[0].source for each, spans in references if each.path == path and spans]
            if not namers:
                message = "it would have to change, but the job does not name it"
                raise InputError(message, file=path, remedy="Make this change by hand.")
            pending += map(path_of, namers)
    return moves


def _relocated(draft: Draft, moves: _Moves) -> Draft:
    """Return the draft with its references to other files right for the copies' places."""
    renamed: dict[str, str] = {}
    wanted: list[tuple[str, list[Span]]] = []
    for reference, spans in _references(draft):
        name, owner = text_of(reference.word.value), path_of(spans[0].source) if spans else None
        if spans and owner in moves and (new := _new_name(reference, moves, owner)) != name:
            renamed[new] = name
            wanted.append((new, spans))
    pins = [
        Splice(span.source, span.start, span.end, text)
        for span, text in draft.reading.self_references.items()
        if path_of(span.source) in moves
    ]
    for spelling in range(4):
        for choice in islice(product(*(spans for _, spans in wanted)), _MAX_CHOICES):
            names = (name for name, _ in wanted)
            pointers = [_pointer(*each, spelling) for each in zip(choice, names, strict=True)]
            if any(path_of(pointer.source) not in moves for pointer in pointers):
                continue
            for extra in ([], [pin for pin in pins if not _overlaps(pin, pointers)]):
                final = draft.spliced([*pointers, *extra], moves)
                if final and _reads_alike(draft, final, renamed):
                    return final
    destination = next(iter(moves.values()))
    raise InputError("a copy there would not do the same", file=destination, remedy=_ELSEWHERE)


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


def _pointer(span: Span, name: str, spelling: int) -> Splice:
    """Return a splice that puts a file's name into a word, after any `--flag=` in it."""
    source = span.source
    prefix = re.match(r"(?:[-+]*[\w.-]+=)?", source.text[span.start : span.end])
    forms = spellings(name)
    start = span.start + (prefix.end() if prefix else 0)
    return Splice(source, start, span.end, forms[spelling % len(forms)])


def _overlaps(splice: Splice, others: list[Splice]) -> bool:
    return any(
        splice.source is other.source and splice.start < other.end and other.start < splice.end
        for other in others
    )


def _reads_alike(draft: Draft, final: Draft, renamed: dict[str, str]) -> bool:
    def restored(fact: object) -> str:
        text = repr(fact)
        for new, old in renamed.items():
            text = text.replace(repr(new)[1:-1], repr(old)[1:-1])
        return text

    if draft.facts.keys() != final.facts.keys():
        return False
    differing = [key for key, fact in draft.facts.items() if fact != final.facts[key]]
    return all(restored(final.facts[key]) == repr(draft.facts[key]) for key in differing)

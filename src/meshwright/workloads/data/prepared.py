"""Preparing data once, in the run's folder, from where every rank maps it.

The first rank reads and checks the rows. Each rank tokenizes its share of them, and the first joins
the shares in order, so the result does not depend on the ranks. A restart finds it there.
"""

import hashlib
import pickle
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from meshwright.base.errors import InputError
from meshwright.base.files import read_document, write_document
from meshwright.engines.builtin.checkpoint_folders import our_folders
from meshwright.engines.builtin.data_rows import Kind, Row, RowReader
from meshwright.engines.builtin.data_sources import DataSource, data_files, locate
from meshwright.engines.builtin.digests import json_digest
from meshwright.engines.builtin.resuming import data_digest
from meshwright.workloads.data import store
from meshwright.workloads.data.encoding import DATA_VERSION, RowEncoder
from meshwright.workloads.data.order import pack
from meshwright.workloads.data.sources import SourceRows
from meshwright.workloads.data.store import RaggedFile, RaggedWriter
from meshwright.workloads.loop import RankContext, Record
from meshwright.workloads.text import TextCodec, Tokens

T = TypeVar("T")

_FORMAT, _INDEX = "prepared-data/1", "data.json"
_PROGRESS_EVERY_S = 20


def data_version(folder: Path) -> int:
    """Return the `DATA_VERSION` that the run with its checkpoints in `folder` goes by."""
    for checkpoint in our_folders(folder):
        with suppress(InputError):
            return int(checkpoint.read().get("data_version", 1))
    return DATA_VERSION


class PreparedData:
    """A source's usable samples. Every rank must construct it.

    `limit` is the most tokens in a sequence or a prompt. A DPO row is two neighbouring sequences.
    """

    def __init__(
        self,
        context: RankContext[Any],
        text: TextCodec,
        source: DataSource,
        kind: Kind,
        limit: int = 0,
        *,
        held_out: bool = False,
        last_turn_only: bool = False,
        packed: bool = False,
        needed: int | None = None,
    ) -> None:
        self._world, self._text, self._source = context.world, text, source
        self._kind, self._limit, self._packed = kind, limit, packed
        self.version = self._world.gather(data_version(context.folder))[0]
        reader = RowReader(kind, source.columns, last_turn_only or self.version == 1)
        self._location = locate(source, Path())
        seed = context.settings.seed
        self._rows = SourceRows(
            source, self._location, reader, held_out=held_out, seed=seed, needed=needed
        )
        self._purpose = "held-out" if held_out else "training"
        self._work = context.folder / "data" / f"{self._purpose}-unfinished"
        # Only the first rank looks for the folder, as some file systems remember an absent name.
        found = self._find(repr(reader)) if self._world.rank == 0 else None
        folder, index = self._world.gather(found)[0] or (self._work, None)
        self._index: Record = index or self._prepare(folder)
        self._report()
        self.name = folder.name
        """It differs for other rows, or other tokens of them."""
        self.sequences = RaggedFile(folder / "sequences", np.int32)
        self.packs = RaggedFile(folder / "packs", np.int64) if packed else None
        """The sequences in each pack."""
        self.rows = StoredRows(folder / "rows")
        """The row of each prompt."""
        self.columns: list[str] = self._index["columns"]
        self.seed: int | None = None if held_out or (needed and self._index["streams"]) else seed
        """The seed that shuffles the samples, or None if they are read in order."""

    def _find(self, reading: str) -> tuple[Path, Record | None]:
        """Return the data's folder, and its index if it is whole. Otherwise, read the rows."""
        for name in self._text.unused_arguments() if self._purpose == "training" else ():
            self._world.say(f"warning: the chat template does not use its argument {name!r}")
        is_function = self._location.kind == "function"
        content = self._read() if is_function else self._content()
        options = [self.version, reading, self._limit, self._packed, self._text.digest()]
        folder = self._work.with_name(f"{self._purpose}-{json_digest([content, options])[:16]}")
        with suppress(InputError, OSError, KeyError):
            index = read_document(folder / _INDEX, _FORMAT)
            if all((folder / name).stat().st_size == size for name, size in index["bytes"].items()):
                shutil.rmtree(self._work, ignore_errors=True)
                return folder, index
        for other in folder.parent.glob(f"{self._purpose}-*"):
            if re.fullmatch(f"{self._purpose}-[0-9a-f]{{16}}", other.name):
                shutil.rmtree(other)
        if not is_function:
            self._read()
        return folder, None

    def _content(self) -> object:
        # A large file's digest covers only samples of it.
        times = [path.stat().st_mtime_ns for path in data_files(self._location)]
        return [data_digest(self._source, self._location), times]

    def _read(self) -> str:
        """Store the checked rows, and return their digest."""
        shutil.rmtree(self._work, ignore_errors=True)
        self._work.mkdir(parents=True)
        digest, rows = hashlib.sha256(), 0
        with RaggedWriter(self._work / "source") as writer:
            for rows, row in enumerate(self._with_progress(self._rows, "read"), 1):
                try:
                    stored = pickle.dumps(row)
                except (pickle.PicklingError, TypeError, AttributeError) as error:
                    message = f"row {rows} cannot be stored: {error}"
                    raise InputError(message, file=str(self._source)) from None
                digest.update(stored)
                writer.add(stored)
        if not rows:
            raise InputError("it holds no rows", file=str(self._source))
        return digest.hexdigest()

    def _with_progress(self, items: Iterable[T], verb: str) -> Iterator[T]:
        """Say how far it has come, so that neither the user nor the agent takes it for a hang."""
        last = time.monotonic()
        for number, item in enumerate(items, 1):
            yield item
            if time.monotonic() - last > _PROGRESS_EVERY_S:
                self._world.say(f"{self._source}: the first rank has {verb} {number:,} rows")
                last = time.monotonic()

    def _prepare(self, folder: Path) -> Record:
        shares = self._world.gather(self._tokenize_share())
        index = self._finish(folder, shares) if self._world.rank == 0 else {}
        return self._world.gather(index)[0]

    def _tokenize_share(self) -> tuple[Counter[str], list[str]]:
        """Write this rank's sequences, and return its counts of rows and its rows' columns."""
        world, source = self._world, StoredRows(self._work / "source")
        encoder = RowEncoder(self._text, self.version)
        counts: Counter[str] = Counter()
        columns: dict[str, None] = {}
        with (
            RaggedWriter(self._work / f"sequences-{world.rank}") as sequences,
            RaggedWriter(self._work / f"rows-{world.rank}") as rows,
        ):
            mine = range(len(source))[world.share(len(source))]
            for number in self._with_progress(mine, "tokenized"):
                row = source[number]
                try:
                    usable, is_cut = self._usable(encoder, row)
                except InputError as error:
                    place = f"{self._source}, row {number + 1}" if "prompt" in row else self._source
                    raise InputError(f"{place}: {error.message}", remedy=error.remedy) from None
                counts.update(rows=1, usable=int(bool(usable)), cut=int(bool(usable) and is_cut))
                for sequence in usable:
                    sequences.add(sequence)
                if usable and self._kind == "prompts":
                    rows.add(pickle.dumps(row))
                    columns |= dict.fromkeys(row)
        return counts, list(columns)

    def _usable(self, encoder: RowEncoder, row: Row) -> tuple[list[Tokens], bool]:
        """Return what is kept of a row, and whether some of it is cut off."""
        if self._kind == "text":
            return [encoder.stream(row)], False
        if self._kind == "prompts":
            # Cutting a prompt would change the task, and break its chat template.
            tokens = encoder.prompt(row)
            return [tokens] if 0 < len(tokens) <= self._limit else [], False
        if self._kind == "sft":
            whole = encoder.fine_tuning(row, self._limit)
        else:
            whole = [encoder.answered(row, key) for key in ("chosen", "rejected")]
        kept = []
        for sequence in whole:
            learned = np.flatnonzero(sequence[: self._limit] >= 0)
            if len(learned) and learned[0] > 0:
                kept.append(sequence[: learned[-1] + 1])
        if self._kind == "dpo" and len(kept) < 2:
            return [], False
        return kept, any(len(sequence) > self._limit for sequence in whole)

    def _finish(self, folder: Path, shares: list[tuple[Counter[str], list[str]]]) -> Record:
        work = self._work
        store.remove(work / "source")
        for name in ("sequences", "rows"):
            store.join([work / f"{name}-{rank}" for rank in range(len(shares))], work / name)
        if self._packed:
            with RaggedWriter(work / "packs") as writer:
                for rows in pack(RaggedFile(work / "sequences", np.int32).lengths, self._limit):
                    writer.add(np.array(rows, np.int64))
        index = {
            **{key: sum(counts[key] for counts, _ in shares) for key in ("rows", "usable", "cut")},
            "columns": list(dict.fromkeys(name for _, names in shares for name in names)),
            "streams": self._rows.streams,
            "bytes": {path.name: path.stat().st_size for path in work.iterdir()},
        }
        write_document(work / _INDEX, _FORMAT, index)
        work.rename(folder)
        return index

    def _report(self) -> None:
        rows, usable, cut = (self._index[key] for key in ("rows", "usable", "cut"))
        need = f"a response within seq_len {self._limit}"
        if self._kind == "prompts":
            need = f"a prompt within prompt_len {self._limit}"
        name = str(self._source)
        if not usable:
            raise InputError(f"no row has {need}", file=name, remedy="Raise it under `batch`.")
        if usable < rows:
            self._world.say(f"{name}: skipping {rows - usable} of {rows} rows, which lack {need}")
        if cut:
            self._world.say(f"{name}: {cut} of {rows} rows are cut off at seq_len {self._limit}")


class StoredRows:
    """Rows in a memory-mapped file. They are pickled, so that a column keeps its type."""

    def __init__(self, path: Path) -> None:
        self._file = RaggedFile(path, np.uint8)

    def __len__(self) -> int:
        return len(self._file)

    def __getitem__(self, index: int) -> Row:
        row: Row = pickle.loads(self._file[index].tobytes())
        return row

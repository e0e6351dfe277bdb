"""The checked rows of any source. `datasets` reads all but plain text, JSON and CSV files."""

import glob
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.engines.builtin.data_files import file_rows, passages, row_at
from meshwright.engines.builtin.data_formats import data_format
from meshwright.engines.builtin.data_rows import Row, RowReader
from meshwright.engines.builtin.data_sources import DataLocation, DataSource, choose_split, hub_id
from meshwright.workloads.models import seed_of
from meshwright.workloads.user_code import describe, load_object

_MOST_STREAMED_ROWS = 10**7
_HUB_REMEDY = (
    "Check the id, its `name`, `split` and `revision`, and HF_TOKEN for a private data set. "
    "If you meant a file or a folder, paths start at the recipe's folder."
)


class SourceRows:
    """One pass over a source. Only one rank makes it, as a function may give each other rows."""

    def __init__(
        self,
        source: DataSource,
        location: DataLocation,
        reader: RowReader,
        *,
        held_out: bool = False,
        seed: int = 0,
        needed: int | None = None,
    ) -> None:
        """`needed` is how many rows to take from a stream. Without it, a stream must end."""
        self._source, self._location, self._reader = source, location, reader
        self._held_out, self._seed, self._needed = held_out, seed, needed
        self.streams = False
        """Whether the rows came from a generator, which is read in its own order."""

    def __iter__(self) -> Iterator[Row]:
        kind, paths = self._location
        name = self._source.path[0]
        if kind == "function":
            yield from self._checked(self._called(name), name)
        elif kind == "files":
            for path in paths:
                yield from self._file(path, several=len(paths) > 1)
        else:
            yield from self._checked(self._loaded(), name)

    def _checked(self, items: Iterable[object], name: str | Path) -> Iterator[Row]:
        for number, item in enumerate(items, 1):
            yield row_at(item, self._reader, name, number=number)

    def _file(self, path: Path, *, several: bool) -> Iterator[Row]:
        found = data_format(path)
        if found in ("parquet", "arrow"):
            yield from self._checked(_columnar(path, found), path)
        elif found == "text" and self._reader.kind == "text" and not self._reader.columns:
            yield from ({"passage": passage, "ends": False} for passage in passages(path))
            if several:
                yield {"passage": "", "ends": True}
        else:
            yield from file_rows(path, self._reader)

    def _loaded(self) -> Iterator[object]:
        source, (kind, paths) = self._source, self._location
        with _datasets(source.path[0], _HUB_REMEDY if kind == "hub" else "") as datasets:
            if paths and any((paths[0] / x).is_file() for x in ("state.json", "dataset_dict.json")):
                yield from self._split_of(datasets.load_from_disk(paths[0], keep_in_memory=False))
                return
            options = {
                "path": str(paths[0].absolute()) if paths else hub_id(source),
                "name": source.name or None,
                "revision": source.revision or None,
                "data_files": list(source.data_files) or None,
            }
            if source.split:
                yield from datasets.load_dataset(**options, split=source.split)
            else:
                yield from self._split_of(datasets.load_dataset(**options))

    def _split_of(self, data: Any) -> Any:
        if not isinstance(data, Mapping):
            if self._source.split:
                message = f"it has no splits, so none is named {self._source.split!r}"
                raise InputError(message, file=self._source.path[0], remedy="Leave `split` out.")
            return data
        return data[choose_split(self._source, list(map(str, data)), held_out=self._held_out)]

    def _called(self, reference: str) -> Iterator[object]:
        random.seed(self._seed)
        np.random.seed(seed_of(self._seed))
        given = load_object(reference)
        try:
            data = given() if callable(given) else given
            if not isinstance(data, Iterable) or isinstance(data, str) or type(data) is dict:
                remedy = "Return a datasets.Dataset or a list of rows, or yield them."
                raise InputError(f"{reference} gave no rows", remedy=remedy)
            data = self._split_of(data)
            if getattr(data, "format", {}).get("type") not in (None, "custom"):
                data = data.with_format(None)
            self.streams = not isinstance(data, Sized)
            bare = "text" if self._reader.kind == "text" else "prompt"
            for item in self._bounded(data, reference) if self.streams else data:
                row = item if isinstance(item, Mapping) else {bare: item}
                yield {key: list(x) if isinstance(x, tuple) else x for key, x in row.items()}
        except MeshwrightError:
            raise
        except Exception as error:
            raise InputError(f"{reference} raised {describe(error)}") from None

    def _bounded(self, stream: Iterable[object], reference: str) -> Iterator[object]:
        items = iter(stream)
        yield from islice(items, self._needed or _MOST_STREAMED_ROWS)
        if not self._needed and list(islice(items, 1)):
            raise InputError(
                f"{reference} streams more than the limit of {_MOST_STREAMED_ROWS:,} rows",
                remedy="End the stream, as with `take`, or return a datasets.Dataset.",
            )


def _columnar(path: Path, found: str) -> Iterator[object]:
    with _datasets(path) as datasets:
        # Streaming spares the copy in datasets' cache.
        files = glob.escape(str(path.absolute()))
        yield from datasets.load_dataset(found, data_files=files, split="train", streaming=True)


@contextmanager
def _datasets(name: str | Path, remedy: str = "") -> Iterator[Any]:
    """Give the datasets package, and turn whatever it raises into an error that names the data."""
    try:
        import datasets
    except ImportError:
        remedy = "Install meshwright with its `train` extra."
        raise InputError("reading it needs `datasets`", file=name, remedy=remedy) from None
    datasets.disable_progress_bars()
    # Or it would report each reading of a local file to the Hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield datasets
    except (MeshwrightError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"cannot load it: {cause:.500}", file=name, remedy=remedy) from None

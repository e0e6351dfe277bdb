"""Preflight of data. It reads a bounded amount, runs none of the user's code and needs no Hub."""

from collections.abc import Collection
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.base.files import cache_root, read_json
from meshwright.base.units import MIB
from meshwright.engines.builtin.data_files import file_rows, is_json_array
from meshwright.engines.builtin.data_formats import COMPRESSED, data_format, open_data
from meshwright.engines.builtin.data_rows import Kind, RowReader
from meshwright.engines.builtin.data_sources import (
    DataLocation,
    DataSource,
    choose_split,
    folder_files,
    locate,
)
from meshwright.engines.builtin.functions import check_function
from meshwright.engines.interface import MissingInput, Role, SettingError

# Past these, the ranks are the first to see a fault, so that a launch stays quick.
_MOST_PARSED_BYTES = 16 * MIB
_MOST_DECODED_BYTES = 1024 * MIB
_FIRST_ROWS = 100
_MOST_FILES = 64

Columns = frozenset[str]


def check_data(role: Role, key: str, source: DataSource, kind: Kind) -> list[str] | None:
    """Refuse data that does not hold rows of this kind, as far as can be seen quickly.

    Return the fields of its rows, or None if only the ranks will know them.
    """
    try:
        location = locate(source, role.workdir, key)
    except MissingInput as error:
        # An asset is staged later, and another machine's folder is not here.
        if not role.workdir.is_dir() or error.path.absolute().is_relative_to(cache_root()):
            return None
        raise
    _refuse_unused_keys(key, source, location)
    if location.kind == "function":
        check_function(role, key, source.path[0])
        return None
    columnar = (data_format(path) in ("parquet", "arrow") for path in location.paths[:_MOST_FILES])
    if (location.kind != "files" or any(columnar)) and not find_spec("datasets"):
        if role.run:
            return None
        remedy = "Install meshwright with its `train` extra."
        raise SettingError(("settings", key), f"{source} needs `datasets`", remedy=remedy)
    if location.kind == "hub":
        return None
    if location.kind == "folder":
        found = _folder_columns(location.paths[0], source, kind, held_out=key == "eval_data")
    else:
        found = _files_columns(location.paths, source, kind)
    return None if found is None else sorted(found)


def _refuse_unused_keys(key: str, source: DataSource, location: DataLocation) -> None:
    unused = {
        "files": ("name", "split", "revision", "data_files"),
        "function": ("name", "revision", "data_files"),
        "folder": ("revision",),
    }
    for name in unused.get(location.kind, ()):
        if getattr(source, name):
            message = f"`{name}` has no effect on {source.path[0]}, which is no Hub id"
            raise SettingError(("settings", key), message, remedy="Leave it out.")


def _files_columns(paths: tuple[Path, ...], source: DataSource, kind: Kind) -> Columns | None:
    found: list[Columns | None] = []
    checked = paths[:_MOST_FILES]
    for path in checked:
        if data_format(path) == "tokens" and (kind != "text" or len(paths) > 1):
            remedy = "Only the flow `train` learns from one, as its only file."
            raise InputError("an array of token ids has no rows", file=path, remedy=remedy)
        status, columns = path.stat(), tuple(source.columns.items())
        version = (status.st_mtime_ns, status.st_size)
        found.append(_file_columns(path, kind, columns, len(checked), version))
    if None in found or len(paths) > _MOST_FILES:
        return None
    return frozenset(name for names in found for name in names or ())


@lru_cache(maxsize=2 * _MOST_FILES)
def _file_columns(
    path: Path, kind: Kind, columns: tuple[tuple[str, str], ...], among: int, _version: object
) -> Columns | None:
    """Check one file `among` so many. Each version is read once, as a sweep's points share it."""
    found, reader = data_format(path), RowReader(kind, dict(columns))
    if found == "tokens":
        return None
    if found in ("parquet", "arrow"):
        return _columnar_columns(path, found, reader)
    size = _decoded_size(path, _MOST_DECODED_BYTES // among)
    if found == "text" and kind == "text" and not columns:
        return None
    whole = size <= _MOST_PARSED_BYTES // among
    if not whole and found != "table" and is_json_array(path):
        return None
    names: set[str] = set()
    for number, row in enumerate(file_rows(path, reader), 1):
        names.update(row)
        if not whole and number == _FIRST_ROWS:
            break
    if not names:
        raise InputError("it holds no rows", file=path)
    return frozenset(names)


def _decoded_size(path: Path, most: int) -> int:
    """Decode about `most` characters, to find what is not UTF-8. Return how many there were."""
    size, blank = 0, True
    # Decompressing is ten times slower than decoding.
    most = most // 10 if path.suffix.lower() in COMPRESSED else most
    with open_data(path, "rt") as file:
        while size < most and (text := file.read(MIB)):
            size, blank = size + len(text), blank and text.isspace()
    if blank:
        raise InputError("the file is empty", file=path)
    return size


def _columnar_columns(path: Path, found: str, reader: RowReader) -> Columns:
    """Check the schema of a Parquet or Arrow file. pyarrow imports far faster than datasets."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as file:
            if found == "parquet":
                table = pq.ParquetFile(file)
                schema, has_rows = table.schema_arrow, table.metadata.num_rows > 0
            elif file.read_at(6, 0) == b"ARROW1":
                table = pa.ipc.open_file(file)
                schema, has_rows = table.schema, table.num_record_batches > 0
            else:
                table = pa.ipc.open_stream(file)
                schema, has_rows = table.schema, any(batch.num_rows for batch in table)
    except (pa.ArrowException, OSError) as error:
        remedy = "It may be cut short. Copy or download it again."
        message = f"cannot read it as {found.title()}: {error}"
        raise InputError(message, file=path, remedy=remedy) from None
    if not has_rows:
        raise InputError("it holds no rows", file=path)
    names = _checked_columns(schema.names, reader, path)
    if "reward_model" in names:
        reward = schema.field("reward_model").type
        if not pa.types.is_struct(reward) or "ground_truth" in [each.name for each in reward]:
            names |= {"ground_truth"}
    return names


def _checked_columns(names: Collection[str], reader: RowReader, path: Path) -> Columns:
    try:
        reader.check_columns(names)
    except InputError as error:
        message = error.message.replace("the row has no", "it has no column")
        raise InputError(message, file=path, remedy=error.remedy) from None
    return frozenset([*names, *reader.columns, "prompt"])


def _folder_columns(
    folder: Path, source: DataSource, kind: Kind, *, held_out: bool
) -> Columns | None:
    """Check a folder of `save_to_disk`. Which files of a repository count is left to datasets."""
    if (index := folder / "dataset_dict.json").is_file():
        splits = list(map(str, read_json(index).get("splits", [])))
        plain = source.model_copy(update={"split": source.split.partition("[")[0]})
        folder /= choose_split(plain, splits, held_out=held_out)
    files = folder_files(folder)
    if not files:
        raise InputError("the folder holds no data", file=folder)
    arrow = [path for path in files if path.suffix == ".arrow"]
    if arrow and (folder / "state.json").is_file():
        return _columnar_columns(arrow[0], "arrow", RowReader(kind, source.columns))
    return None

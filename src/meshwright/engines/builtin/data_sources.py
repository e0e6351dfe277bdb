"""A setting that names data, and where it lies: in files, a folder, the Hub or a function."""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ValidationError, model_serializer

from meshwright.base.errors import InputError, nearest
from meshwright.engines.builtin.data_formats import DATA_SUFFIXES
from meshwright.engines.builtin.data_rows import COLUMNS
from meshwright.engines.builtin.functions import names_function
from meshwright.engines.interface import MissingInput
from meshwright.recipe.fields import RecipeSection
from meshwright.spec.catalogue import is_hub_id

_HUB_PREFIX = "hf://datasets/"


class DataSource(RecipeSection):
    """Data as a recipe names it. The keys but `columns` are those of `datasets.load_dataset`."""

    path: tuple[str, ...]
    """Files and globs, or one folder, Hub id or function."""
    name: str = ""
    split: str = ""
    revision: str = ""
    data_files: tuple[str, ...] = ()
    columns: dict[str, str] = {}  # noqa: RUF012
    """The data's own name for each of our columns."""

    def __str__(self) -> str:
        more = f" and {len(self.path) - 1} more" if len(self.path) > 1 else ""
        return self.path[0] + more + (f" ({self.split})" if self.split else "")

    @model_serializer
    def _as_written(self) -> Any:
        given = {key: value for key, value in vars(self).items() if value}
        return self.path[0] if given == {"path": self.path[:1]} else given


def _parse_source(value: Any) -> Any:
    if value in ("", None) or isinstance(value, DataSource):
        return value or None
    given = dict(value) if isinstance(value, dict) else {"path": value}
    for key, item in given.items():
        if key not in DataSource.model_fields:
            raise ValueError(f"unknown key {key!r}. {nearest(key, DataSource.model_fields)}")
        if key in ("path", "data_files"):
            items = item if isinstance(item, list | tuple) else [item]
            given[key] = [str(x) if type(x) is int else x for x in items if x not in ("", None)]
        elif type(item) is int:
            given[key] = str(item)
    if not given.get("path"):
        raise ValueError("it needs a `path`: a file, a folder, a Hub id or a function")
    try:
        source = DataSource.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ValueError(f"{error['loc'][0]}: {error['msg'].lower()}") from None
    for column in source.columns:
        if column not in COLUMNS:
            raise ValueError(
                f"{column!r} is none of our columns; write OURS: YOURS. {nearest(column, COLUMNS)}"
            )
    return source


Data = Annotated[DataSource | None, BeforeValidator(_parse_source)]
"""The type of a setting that names data."""


class DataLocation(NamedTuple):
    kind: Literal["files", "folder", "hub", "function"]
    paths: tuple[Path, ...] = ()
    """The files in the order of reading, or the folder."""


def locate(source: DataSource, workdir: Path, key: str = "data") -> DataLocation:
    """Find out what a source names. Raise `MissingInput` for the setting `key` if it is absent."""
    if len(source.path) == 1:
        (name,) = source.path
        if names_function(name):
            return DataLocation("function")
        if (folder := workdir / Path(name).expanduser()).is_dir():
            return DataLocation("folder", (folder,))
        if _is_hub_id(name, workdir):
            return DataLocation("hub")
    return DataLocation(
        "files", tuple(p for name in source.path for p in _files(name, workdir, key))
    )


def hub_id(source: DataSource) -> str:
    return source.path[0].removeprefix(_HUB_PREFIX)


def _is_hub_id(name: str, workdir: Path) -> bool:
    """Return whether this is OWNER/NAME, and not a mistyped path."""
    if name.startswith(_HUB_PREFIX):
        return True
    if not is_hub_id(name) or Path(name).suffix.lower() in DATA_SUFFIXES:
        return False
    return not (workdir / name).parent.exists()


def _files(name: str, workdir: Path, key: str) -> list[Path]:
    pattern = Path(name).expanduser()
    if (path := workdir / pattern).is_file():
        return [path]
    if not glob.has_magic(name):
        fault = "a folder, in a list of files" if path.is_dir() else "no such file"
        raise MissingInput(("settings", key), path, fault)
    # Path.glob takes no absolute pattern, and would match hidden files.
    matches = sorted(glob.glob(str(pattern), root_dir=workdir, recursive=True))  # noqa: PTH207
    if files := [workdir / match for match in matches if (workdir / match).is_file()]:
        return files
    raise MissingInput(("settings", key), path, "no file matches")


def folder_files(folder: Path) -> list[Path]:
    """Return the files of a data set's folder, without hidden ones and those that `map` caches."""
    found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    paths = (folder / name for name in sorted(found))
    return [path for path in paths if path.is_file() and not path.match("cache-*.arrow")]


def data_files(location: DataLocation) -> list[Path]:
    return folder_files(location.paths[0]) if location.kind == "folder" else list(location.paths)


def choose_split(source: DataSource, splits: list[str], *, held_out: bool) -> str:
    """Return the split to read: the one named, the usual one for the purpose, or the only one."""
    usual = ("validation", "test") if held_out else ("train",)
    if len(splits) == 1 and not source.split:
        return splits[0]
    for split in (source.split,) if source.split else usual:
        if split in splits:
            return split
    raise InputError(
        f"it has no split {source.split or usual[0]!r}",
        file=source.path[0],
        remedy=f"Set `split` beside `path`, to one of {', '.join(splits)}.",
    )

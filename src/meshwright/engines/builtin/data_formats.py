"""Detecting a data file's format, so that a table or an archive is never trained on as text."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from meshwright.base.errors import InputError

Format = Literal["text", "json", "table", "parquet", "arrow", "tokens"]

_HEAD_BYTES = 1 << 16
_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".npy": "tokens",
}
_BY_START: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff" * 4: "arrow",
}
COMPRESSED: dict[str, Callable[..., IO[Any]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
DATA_SUFFIXES = (*_BY_SUFFIX, *COMPRESSED, ".txt", ".md", ".py")
_LFS_POINTER = b"version https://git-lfs"
_CONVERT = "Save its rows as Parquet, JSON Lines or CSV."
_UNPACK = "Unpack it, and name the file inside."
_TO_NPY = "Save token ids with `numpy.save`, as a .npy file."
# What it is, how its bytes start, its suffixes, and the remedy.
_REFUSED: tuple[tuple[str, bytes, str, str], ...] = (
    ("a Git LFS pointer", _LFS_POINTER, "", "Fetch the data with `git lfs pull`."),
    ("UTF-16 or UTF-32 text", rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff", "", "Save it as UTF-8."),
    ("a spreadsheet", rb"\xd0\xcf\x11\xe0", ".xlsx .xlsm .xls .ods", "Save it as CSV, in UTF-8."),
    ("a document", rb"%PDF-|\{\\rtf", ".pdf .docx .rtf", "Save its text as a UTF-8 file."),
    ("a NumPy file", rb"\x93NUMPY", ".npz", _TO_NPY),
    ("a pickle", rb"\x80[\x02-\x05]", ".pkl .pickle .pt .pth", f"{_CONVERT} {_TO_NPY}"),
    (
        "a compressed file or an archive",
        rb"\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|PK\x03\x04|7z\xbc\xaf|\x04\x22\x4d\x18",
        ".tgz .zst .zip .7z .lz4 .tar",
        _UNPACK,
    ),
    ("a binary file", rb"[^\0]{0,1024}\0", ".bin .idx .h5 .safetensors", f"{_CONVERT} {_TO_NPY}"),
)
_OUR_COLUMNS = (b"text", b"prompt", b"messages")
_JSON_ROW = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_COLUMN = rb'"?[\w .-]{0,40}"?'
_HEADER = re.compile(rb"%s([,;\t]%s)+\r?\n" % (_COLUMN, _COLUMN))


@contextmanager
def open_data(path: Path, mode: Literal["rb", "rt"]) -> Iterator[Any]:
    """Open a data file, which may be compressed. What goes wrong in reading it names the file."""
    opener = COMPRESSED.get(path.suffix.lower(), open)
    try:
        with opener(path, mode, encoding="utf-8-sig" if mode == "rt" else None) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(
            f"not UTF-8 text (it holds the byte {error.object[error.start]:#04x})",
            file=path,
            line=_first_undecodable_line(path),
            remedy="Save it as UTF-8.",
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read it: {cause}", file=path) from None


def _first_undecodable_line(path: Path) -> int:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with open_data(path, "rb") as file:
        while block := file.read(_HEAD_BYTES):
            try:
                decoder.decode(block)
            except UnicodeDecodeError as error:
                return line + error.object.count(b"\n", 0, error.start)
            line += block.count(b"\n")
    return line


def data_format(path: Path) -> Format:
    """Return how to read a file, or refuse it and say what it is."""
    compressed = path.suffix.lower() in COMPRESSED
    suffix = (Path(path.stem) if compressed else path).suffix.lower()
    with open_data(path, "rb") as file:
        head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
    if not head:
        raise InputError("the file is empty", file=path)
    if not compressed and not head.startswith(_LFS_POINTER):
        by_start = (found for start, found in _BY_START.items() if head.startswith(start))
        if (binary := next(by_start, _BY_SUFFIX.get(suffix))) in ("parquet", "arrow", "tokens"):
            return binary
    for what, start, suffixes, remedy in _REFUSED:
        if suffix in suffixes.split() or re.match(start, head):
            message = f"this is {what}, which the built-in engines do not read"
            raise InputError(message, file=path, remedy=remedy)
    if _BY_SUFFIX.get(suffix) in ("json", "table"):
        return _BY_SUFFIX[suffix]
    if _JSON_ROW.match(head):
        return "json"
    # Spreadsheets save their tab-separated tables as .txt.
    header = _HEADER.match(head)
    names = re.split(rb'[,;\t"\r\n]', header[0].lower()) if header else []
    return "table" if any(name in _OUR_COLUMNS for name in names) else "text"

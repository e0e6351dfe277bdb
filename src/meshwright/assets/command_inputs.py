"""Finding the local files that an asset's command reads, so that a change rebuilds the asset."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Template

from meshwright.assets.folders import fingerprint
from meshwright.base.files import cache_root
from meshwright.base.launch import show_late
from meshwright.base.rundir import runs_root
from meshwright.base.units import KIB

_MAX_SCRIPT_BYTES = 256 * KIB
_QUOTED = re.compile(r"""(["'])([^"'\n]+)\1""")
_WORD = re.compile(r"""[^\s"'`;|&<>()=,:]+""")
_COMMENT = re.compile(r"(^|\s)#.*")
_REDIRECTED_OUTPUT = re.compile(r">\s*[^\s;|&)]+")
_SCRATCH_VARIABLE = re.compile("CACHE|HOME$|TMP|TEMP")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/run/", "/usr/")


def local_inputs(
    argv: Sequence[str],
    env: Mapping[str, str],
    folder: Path,
    inherited: Mapping[str, str],
    assets: Sequence[Path],
) -> dict[str, str]:
    """Return the fingerprint of each existing path that a command mentions, outside its `assets`.

    A word may be a whole shell line. Shell and Python scripts among the paths are searched too.
    """
    environ = {**inherited, **env}
    words = [*argv, *(value for name, value in env.items() if not _SCRATCH_VARIABLE.search(name))]
    texts = [show_late(word) for word in words]
    names = [name for text in texts for name in (text, *_names_in(text, shell=True))]
    pending, found = list(_paths(names, folder, environ)), dict[str, str]()
    while pending:
        path = pending.pop()
        if str(path) not in found and not any(map(path.is_relative_to, assets)):
            found[str(path)] = ""
            with suppress(OSError):
                found[str(path)] = fingerprint(path, skip=(runs_root(), cache_root()))
                # In a script, a lone dot or slash is far more often a separator than a folder.
                inner = (name for name in _names_in_script(path) if name.strip("./*?"))
                pending += _paths(inner, folder, environ)
    return dict(sorted(found.items()))


def _names_in_script(path: Path) -> list[str]:
    if path.suffix not in (".py", ".sh") or path.stat().st_size > _MAX_SCRIPT_BYTES:
        return []
    text = _COMMENT.sub("", path.read_text(errors="replace"))
    return _names_in(text, shell=path.suffix == ".sh")


def _names_in(text: str, *, shell: bool) -> list[str]:
    if shell:
        text = _REDIRECTED_OUTPUT.sub("", text)
    quoted = [match[2] for match in _QUOTED.finditer(text)]
    return [*quoted, *_WORD.findall(text.replace('"', ""))] if shell else quoted


def _paths(names: Iterable[str], folder: Path, environ: Mapping[str, str]) -> Iterator[Path]:
    variables = {**environ, "PWD": str(folder)}
    for name in dict.fromkeys(names):
        text = os.path.expanduser(Template(name).safe_substitute(variables))  # noqa: PTH111
        if not text or "\0" in text or not text.strip("/*"):
            continue
        is_pattern = "*" in text or "?" in text
        for match in glob.glob(text, root_dir=folder) if is_pattern else [text]:  # noqa: PTH207
            path = os.path.normpath(folder / match)
            if _could_be_input(path, folder):
                yield Path(path)


def _could_be_input(path: str, folder: Path) -> bool:
    if not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113 (too long a name)
        return False
    if Path(path).is_relative_to(cache_root()) or Path(path) == runs_root():
        return False
    if Path(path).is_relative_to(folder):
        return True
    # Commands use /tmp and the home folder for scratch files, so those change all the time.
    general = path.count("/") < 2 or path in ("/var/tmp", os.path.expanduser("~"))  # noqa: PTH111
    return not (general or path.startswith(_SYSTEM_FOLDERS))

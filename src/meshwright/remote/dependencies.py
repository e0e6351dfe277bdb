"""meshwright's own dependencies, as files that can be sent to a Python without internet."""

import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from meshwright.remote.far_python import PACKAGE
from meshwright.transport.session import last_words

Files = list[tuple[Path, list[str]]]
"""Folders of packages, each with the files to take from it."""


def requirements() -> list[str]:
    """Return what meshwright needs. In a checkout, the installed metadata may be out of date."""
    with suppress(OSError, KeyError, tomllib.TOMLDecodeError):
        project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["project"]
        if project["name"] == "meshwright":
            return list(project["dependencies"])
    return _without_extras(metadata.requires("meshwright"))


def _without_extras(listed: Iterable[str] | None) -> list[str]:
    return [line for line in listed or () if not re.search(r"\bextra\s*==", line)]


def _project(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _release(version: str) -> list[int]:
    numbers = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    return numbers + [0] * (4 - len(numbers))


def unmet(needs: Sequence[str], installed: Mapping[str, str]) -> list[str]:
    """Return the requirements that no installed version meets. Ours use only `>=` and `<`."""
    versions = {_project(name): _release(version) for name, version in installed.items()}

    def is_met(need: str) -> bool:
        version, bounds = versions.get(_project(need)), re.findall(r"(>=|<)([\d.]+)", need)
        return version is not None and all(
            (version < _release(bound)) == (sign == "<") for sign, bound in bounds
        )

    return [need for need in needs if not is_met(need)]


@contextmanager
def files_for(missing: Sequence[str], there: Mapping[str, Any]) -> Iterator[Files | str]:
    """Give the block the files that meet requirements on a described Python, or why it cannot."""
    kept = {_project(need) for need in requirements() if need not in missing}
    if there["abi"] == sysconfig.get_config_var("EXT_SUFFIX") and _runs_there(missing, there):
        yield _files(_installed_here(missing), kept)
        return
    # What it has, and what its torch may have been built for, must not be replaced.
    pins = [f"{name}=={v}" for name, v in there["installed"].items() if _project(name) in kept]
    glibc = _release(there["glibc"] or "2.17")[1]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc + 1))]
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-input"]
        pip += [f"--dest={folder}", "--only-binary=:all:", f"--python-version={there['version']}"]
        pip += [f"--platform={tag}_{there['machine']}" for tag in tags]
        done = subprocess.run([*pip, *missing, *pins], capture_output=True, errors="replace")
        if done.returncode:
            yield last_words(done.stderr, 1)
            return
        for wheel in sorted(Path(folder).glob("*.whl")):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        yield _files(metadata.distributions(path=[folder]), kept)


def _runs_there(missing: Sequence[str], there: Mapping[str, Any]) -> bool:
    """Return whether the copies that we run on were built for a C library that it has."""
    for each in _installed_here(missing):
        tags = re.findall(r"^Tag: .*-(.*)$", each.read_text("WHEEL") or "", re.MULTILINE)
        needed = re.findall(r"manylinux_(\d+)_(\d+)", " ".join(tags))
        oldest = min((_release(".".join(version)) for version in needed), default=None)
        portable = "any" in tags or (oldest and oldest <= _release(there["glibc"] or "0"))
        # conda's packages rest on libraries that lie outside them.
        if not (portable and each.files) or each.read_text("INSTALLER") in ("conda", "conda\n"):
            return False
    return True


def _installed_here(needs: Sequence[str]) -> list[metadata.Distribution]:
    """Return the distributions that meet requirements here, and all that those need."""
    found: dict[str, metadata.Distribution] = {}
    pending = list(needs)
    while pending:
        name = _project(pending.pop())
        if name not in found and (each := next(iter(metadata.distributions(name=name)), None)):
            found[name] = each
            pending += _without_extras(each.requires)
    return list(found.values())


def _files(distributions: Iterable[metadata.Distribution], kept: set[str]) -> Files:
    """List their files. The metadata of all comes last, since it says that they are installed."""
    code, descriptions = [], []
    for each in distributions:
        if _project(each.metadata["Name"]) not in kept:
            folder = Path(str(each.locate_file("")))
            wanted = [x for x in each.files or () if not {"..", "__pycache__"} & {*x.parts}]
            names = [str(name) for name in wanted if (folder / name).is_file()]
            code.append((folder, [name for name in names if ".dist-info/" not in name]))
            descriptions.append((folder, [name for name in names if ".dist-info/" in name]))
    return code + descriptions

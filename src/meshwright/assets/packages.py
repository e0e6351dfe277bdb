"""Installing the Python packages that this environment lacks into a folder of their own."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from meshwright.assets.folders import remove_tree
from meshwright.base.errors import MeshwrightError

_FILE_OPTIONS = ("-r", "--requirement", "-c", "--constraint")
_SWITCHES = ("--pre", "-U", "--upgrade", "--prefer-binary", "--ignore-installed")


def pip_words(requirements: Sequence[str], folder: Path) -> list[str | Path]:
    """Return pip's arguments, with those that name something on disk as paths."""
    words: list[str | Path] = []
    for item in requirements:
        for word in _option_words(item) if item.startswith("-") else [item]:
            if word in ("-e", "--editable"):
                raise MeshwrightError("an editable package cannot be frozen; drop the -e")
            looks_local = word.startswith((".", "/")) or word.endswith((".whl", ".tar.gz", ".txt"))
            after_option = bool(words) and words[-1] in (*_FILE_OPTIONS, "-f", "--find-links")
            local = (looks_local or after_option or "/" in word) and (folder / word).exists()
            words.append(folder / word if local else word)
    return words


def _option_words(option: str) -> list[str]:
    try:
        return shlex.split(option)
    except ValueError as error:
        raise MeshwrightError(f"an option cannot be read: {error}") from None


def install(words: Sequence[str | Path], into: Path, run: Callable[[list[str]], None]) -> str:
    """Install what the environment lacks, and return the versions.

    `pip install --target` alone would install every dependency again, and a second torch would
    then hide the machine's own.
    """
    if find_spec("pip") is None:
        raise MeshwrightError(f"pip is missing; install it with {sys.executable} -m ensurepip")
    scratch = into.with_name("scratch")
    scratch.mkdir()
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
    args, options = [], []
    for index, word in enumerate(words):
        before = str(words[index - 1]) if index else ""
        is_value = before.startswith("-") and "=" not in before and not _is_switch(before)
        if isinstance(word, Path) and word.is_dir() and not is_value:
            # pip builds in place, which would leave build/ in the user's folder.
            ignore = shutil.ignore_patterns(".venv*", "build", "__pycache__")
            word = shutil.copytree(word, scratch / str(index) / word.name, ignore=ignore)
        args.append(str(word))
        is_option = is_value or args[-1].startswith("-")
        if is_option and not _names_requirements_file(before, args[-1]):
            options.append(args[-1])
    run([*pip, "--quiet", "--dry-run", "--report", str(scratch / "report.json"), *args])
    needed = json.loads((scratch / "report.json").read_bytes())["install"]
    if needed:
        options += ["--target", str(into)]
        run([*pip, "--quiet", "--no-deps", *options, *map(_pinned_url, needed)])
    else:
        (into / "README").write_text("The environment had all of these packages already.\n")
    remove_tree(scratch)
    versions = sorted(f"{x['metadata']['name']}=={x['metadata']['version']}" for x in needed)
    return " ".join(versions) or "installed already"


def _is_switch(option: str) -> bool:
    return option in _SWITCHES or (option.startswith("--no-") and option != "--no-binary")


def _names_requirements_file(before: str, word: str) -> bool:
    return before in _FILE_OPTIONS or word.partition("=")[0] in _FILE_OPTIONS


def _pinned_url(item: Mapping[str, Any]) -> str:
    """Return a requirement for the exact file that pip chose, so no index can substitute one."""
    origin = item["download_info"]
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{item['metadata']['name']} @ {url}{inside}"

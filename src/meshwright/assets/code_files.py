"""Selecting the files of a checkout that go into a run's copy of the code."""

import os
import stat
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from meshwright.assets.folders import SKIPPED_NAMES, matches, walk, with_parents
from meshwright.assets.privacy import Privacy
from meshwright.assets.provenance import ask_git, repository_of
from meshwright.assets.sent_code import sent_names
from meshwright.base.errors import MeshwrightError
from meshwright.base.files import cache_root
from meshwright.base.units import MIB, format_bytes
from meshwright.recipe.load import Resolved
from meshwright.recipe.tree import COMMAND_LINE, Origin, Scalar, texts

MAX_FILES = 200_000
_MAX_LISTING_BYTES = 32 * MIB
_LIST = ("ls-files", "-z", "--others", "--exclude-standard", "--exclude=__pycache__/")
_SMALLER = "List what the job does not need in .gitignore or code.exclude, or set code.root."
# Limits on the other files that a sweep's point gets copies of. Past these, it gets symlinks.
_SMALL_FILE_BYTES, _SMALL_FOLDER_FILES = MIB, 500
_SMALL_TOTAL_BYTES, _SMALL_TOTAL_FILES = 32 * MIB, 2000


@dataclass
class CodeFiles:
    """The contents of a snapshot that is about to be made, as paths relative to `root`."""

    root: Path
    live: bool = False
    """Whether it is a local sweep point's working folder, which each resume updates."""
    files: dict[str, os.stat_result] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    """Folders to create even if they are empty."""
    linked: list[str] = field(default_factory=list)
    """Paths to symlink instead of copying."""
    private: list[str] = field(default_factory=list)
    """Paths that are left out because they are private."""


def select_code(
    resolved: Resolved, runs: Path, *, root: Path | None = None, point: bool = False
) -> CodeFiles:
    """List the files to freeze, and refuse too many. `runs` is the folder of run directories.

    A sweep's `point` also gets small ignored paths that its recipe names, since it may write there.
    """
    selected = CodeFiles(root or code_root(resolved))
    root, exclude = selected.root, resolved.recipe.code.exclude
    privacy = Privacy(root, resolved.source.path)
    settings = privacy.home_settings()
    left_out = [f"{name}/" for name in (*_our_folders(root, runs), *settings)]
    sent = sent_names(root)
    names = _listing(root, left_out) if sent is None else sent
    known, private = set(names), dict.fromkeys(settings)
    for name in names:
        folder, _, base = name.rpartition("/")
        is_run = base == "launch.json" and f"{folder}/recipe.json" in known
        if folder and (is_run or base == "pyvenv.cfg"):
            left_out.append(f"{folder}/")
    skip, prefix = tuple(left_out), f"{root}/"
    for name in names:
        if name.startswith(skip) or (exclude and matches(name, exclude)):
            continue
        if part := privacy.private_part(name):
            private[part] = None
            continue
        try:
            info = os.lstat(prefix + name)
        except (FileNotFoundError, NotADirectoryError):  # Deleted, and not yet committed.
            continue
        if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            selected.files[name] = info
    selected.private = sorted(private)
    _refuse_too_much(selected, resolved)
    if point:
        _add_named_paths(selected, resolved, _SmallFiles(selected, resolved, runs))
    return selected


def select_working_folder(resolved: Resolved, runs: Path, *, root: Path | None = None) -> CodeFiles:
    """Select a local sweep point's working folder: its recipe's surroundings, copied or linked."""
    inner = code_root(resolved)
    named = [inner, *(path for _, path, _ in named_paths(resolved))]
    selected = CodeFiles(root or Path(os.path.commonpath(named)), live=True)
    small, folder = _SmallFiles(selected, resolved, runs), resolved.folder.resolve()
    # The recipe's own folder comes first, while there is most room for copies.
    way = [path for path in (folder, *folder.parents) if path.is_relative_to(selected.root)]
    for above in way:
        for path in sorted(path for path in above.iterdir() if path not in way):
            small.add(str(path.relative_to(selected.root)), copy=above.is_relative_to(inner))
    return selected


class _SmallFiles:
    """Adds paths to a selection: as copies while they are small, and otherwise as symlinks."""

    def __init__(self, selected: CodeFiles, resolved: Resolved, runs: Path) -> None:
        self._selected, self._exclude = selected, resolved.recipe.code.exclude
        self._privacy = Privacy(selected.root, resolved.source.path)
        self._ours = _our_folders(selected.root, runs)
        self._bytes_left, self._files_left = _SMALL_TOTAL_BYTES, _SMALL_TOTAL_FILES

    def add(self, name: str, *, copy: bool = True) -> None:
        selected, path = self._selected, self._selected.root / name
        if path.name in SKIPPED_NAMES or name in self._ours:
            return
        if matches(name, self._exclude) or not os.path.lexists(path):
            return
        info = path.lstat()
        copy = copy and self._files_left > 0 and os.access(path, os.R_OK)
        if copy and stat.S_ISDIR(info.st_mode) and self._is_small_folder(name):
            selected.folders.append(name)
            self._files_left -= 1
            for child in sorted(path.iterdir()):
                self.add(f"{name}/{child.name}")
        elif copy and self._is_small_file(name, info):
            selected.files[name] = info
            self._bytes_left -= info.st_size
            self._files_left -= 1
        else:
            selected.linked.append(name)

    def _is_small_file(self, name: str, info: os.stat_result) -> bool:
        small = info.st_size <= min(_SMALL_FILE_BYTES, self._bytes_left)
        return small and stat.S_ISREG(info.st_mode) and not self._privacy.private_part(name)

    def _is_small_folder(self, name: str) -> bool:
        path = self._selected.root / name
        is_run = (path / "launch.json").exists() and (path / "recipe.json").exists()
        if is_run or (path / "pyvenv.cfg").exists() or self._privacy.private_folder(name):
            return False
        limit = min(_SMALL_FOLDER_FILES, self._files_left)
        try:
            return len(list(islice(walk(path, follow=False, limit=limit), limit))) < limit
        except OSError:
            return False


def _add_named_paths(selected: CodeFiles, resolved: Resolved, small: _SmallFiles) -> None:
    start = resolved.folder.resolve().relative_to(selected.root)
    present = with_parents([start, *(name.rpartition("/")[0] for name in selected.files)])
    for _, path, _ in named_paths(resolved):
        if path.is_relative_to(selected.root):
            inside = path.relative_to(selected.root)
            for part in map(str, (*reversed(inside.parents), inside)):
                if part in selected.files or part in selected.folders or part in selected.linked:
                    break
                if Path(part) not in present:
                    small.add(part)
                    break


def named_paths(resolved: Resolved) -> Iterator[tuple[str, Path, Origin]]:
    """Yield each argument, variable or setting that is an existing relative path, and that path."""
    folder = resolved.folder.resolve()
    given = [Scalar(argument, COMMAND_LINE) for argument in resolved.source.args]
    for key, text in texts(resolved.tree):
        in_role = key[0] == "roles" and key[2:3] in (("run",), ("env",), ("settings",))
        if in_role or key[0] == "env":
            given.append(text)
    for text in given:
        for word in dict.fromkeys([text, text.partition("=")[2]]):
            if word and not word.startswith("/") and "\0" not in word:
                path = os.path.normpath(folder / word)
                if os.path.exists(path):  # noqa: PTH110 (an argument may be too long for a path)
                    yield word, Path(path), text.origin


def _our_folders(root: Path, runs: Path) -> list[str]:
    ours = [path.resolve() for path in (runs, cache_root())]
    return [str(p.relative_to(root)) for p in ours if p != root and p.is_relative_to(root)]


def _refuse_too_much(selected: CodeFiles, resolved: Resolved) -> None:
    root, files = selected.root, selected.files
    section, origin = resolved.recipe.code, resolved.origin("code")
    sizes = Counter[str]()
    for name, info in files.items():
        sizes[name.partition("/")[0]] += info.st_size
    if len(files) > MAX_FILES:
        raise origin.error(f"{root} has more than the limit of {MAX_FILES:,} files", _SMALLER)
    if sizes.total() > section.max_size:
        largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(3))
        raise origin.error(
            f"the code in {root} takes {format_bytes(sizes.total())}, and code.max_size is "
            f"{format_bytes(section.max_size)}; the largest parts are {largest}",
            _SMALLER,
        )


def code_root(resolved: Resolved) -> Path:
    """Return the folder that a run's frozen code is a copy of."""
    folder = resolved.folder.resolve()
    if resolved.recipe.code.root:
        root = resolved.path(resolved.recipe.code.root, "code", "root").resolve()
        if not folder.is_relative_to(root):
            message = f"code.root is {root}, which does not hold the recipe's folder"
            raise resolved.origin("code", "root").error(message)
        return root
    return _repository(folder) or folder


def _repository(folder: Path) -> Path | None:
    """Return the git repository that holds `folder`, unless it ignores the folder."""
    root = repository_of(folder)
    ignored = root and root != folder and ask_git(folder, ["check-ignore", "."], MIB)
    return None if ignored else root


def _listing(root: Path, left_out: Iterable[str] = ()) -> list[str]:
    paths = ["--", ".", *(f":(exclude,literal){name}" for name in left_out)]
    text = None
    if _repository(root):
        text = ask_git(root, [*_LIST, "--cached", *paths], _MAX_LISTING_BYTES)
    if text is None:
        # An empty repository elsewhere lets git apply the folder's .gitignore files.
        with tempfile.TemporaryDirectory() as empty:
            ask_git(root, ["init", "--quiet", "--bare", "--template=", empty], MIB)
            where = [f"--git-dir={empty}", f"--work-tree={root}"]
            text = ask_git(root, [*where, *_LIST, *paths], _MAX_LISTING_BYTES)
    if text is None:
        return [name for name, _ in walk(root, follow=False)]
    if len(text) > _MAX_LISTING_BYTES:
        message = f"{root} has far more than the limit of {MAX_FILES:,} files"
        raise MeshwrightError(message, remedy=_SMALLER)
    names = list(dict.fromkeys(text.split("\0")[:-1]))
    modules = (root / ".gitmodules").exists()
    # Git gives a submodule, or another repository in this one, as one name.
    for name in [name for name in names if modules or name.endswith("/")]:
        if (root / name / ".git").exists() and not (root / name).is_symlink():
            names += [f"{name.rstrip('/')}/{inner}" for inner in _listing(root / name)]
    return names

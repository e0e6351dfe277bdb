"""Putting this meshwright on a far side, in the user's own folder.

It gets two small virtual environments on top of a Python that is there, whose packages, such as
torch, stay visible. The first adds the dependencies that this Python lacks. The second holds one
version of meshwright.
"""

import fcntl
import json
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from meshwright.base.errors import MeshwrightError
from meshwright.base.files import private_temporary_folder
from meshwright.remote import dependencies, environment_builder
from meshwright.remote.far_python import (
    PACKAGE,
    after_setup,
    digest,
    package_files,
    version_folder,
)
from meshwright.transport.files import push
from meshwright.transport.session import FarSession, FinishedCommand, last_words

_FIND_PYTHON = """\
[ $# = 0 ] && set -- python3 python python3.{13,12,11,14} ~/{miniforge3,miniconda3,anaconda3}/bin/python \
  /opt/conda/bin/python ~/.local/share/uv/python/*/bin/python3 ~/.pyenv/versions/*/bin/python3
for python; do
  command -v "$python" >/dev/null || continue
  "$python" -c 'import sys; print(sys.executable); print(sys.version); sys.exit(sys.hexversion < 0x30b0000)' && exit
  echo "$python is $("$python" -V 2>&1)" >&2
done >&1
exit 1
"""  # noqa: E501
_IMPORTS = "import meshwright.runs.start, meshwright.far_side, numpy, tree_sitter"


def install(
    far: FarSession, folder: str, python: str, setup: Sequence[str], notice: Callable[[str], None]
) -> None:
    """Install meshwright at `version_folder`. An interrupted installation is completed."""
    version = version_folder(folder, python, setup)
    lock_file = private_temporary_folder("ssh", Path("/tmp")) / digest(far.name, folder)
    with lock_file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if far.run(["test", "-e", f"{version}/ready", "-a", "-x", f"{version}/bin/python"]).status:
            notice(f"installing meshwright in {far.name}:{folder}, once for each version")
            _Installation(far, setup, notice).run(folder, python, version)


class _Installation:
    def __init__(self, far: FarSession, setup: Sequence[str], notice: Callable[[str], None]):
        self._far, self._setup, self._notice = far, setup, notice

    def run(self, folder: str, python: str, version: str) -> None:
        base, identity = self._find_python(python)
        needs = dependencies.requirements()
        environment = f"{folder}/dependencies/{digest(identity, needs)}"
        self._add_dependencies(f"{environment}/bin/python", self._build(base, environment), needs)
        packages = self._build(f"{environment}/bin/python", version)
        push(self._far, PACKAGE, f"{packages}/meshwright", package_files())
        self._succeed("import meshwright", f"{version}/bin/python", "-P", "-c", _IMPORTS)
        start = shlex.join([f"{version}/bin/python", "-P", "-m", "meshwright"])
        with tempfile.TemporaryDirectory() as temporary:
            script, marker = Path(temporary, "mw"), Path(temporary, "ready")
            script.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
            script.chmod(0o755)
            marker.touch()
            push(self._far, PACKAGE, version, [], instead={"bin/mw": script, "ready": marker})

    def _find_python(self, stated: str) -> tuple[str, list[str]]:
        """Return the path of a Python that is new enough, and what tells it from any other."""
        far = self._far
        given = [far.absolute(stated) if "/" in stated else stated] if stated else []
        done = far.run(after_setup(self._setup, _FIND_PYTHON, *given))
        if not done.status:
            identity = done.stdout.decode(errors="surrogateescape").splitlines()[-2:]
            return identity[0], identity
        found = f" ({last_words(done.stderr.decode(errors='replace'), 4)})" if done.stderr else ""
        where = f"at {stated}" if stated else "on PATH or in the usual places"
        raise MeshwrightError(
            f"{far.name} has no Python 3.11 or later {where}{found}",
            remedy="Name one in cluster.remote.python, or put the line that provides one, such as "
            "`module load python`, in cluster.remote.setup.",
        )

    def _add_dependencies(self, python: str, packages: str, needs: list[str]) -> None:
        """Try the far side's own pip, then the copies that we run on, then this machine's pip."""
        there = self._build(python)
        if not (missing := dependencies.unmet(needs, there["installed"])):
            return
        self._notice(f"adding what its Python lacks: {', '.join(missing)}")
        options = ["--only-binary=:all:", "--retries=0", "--timeout=10", "--no-input", "--quiet"]
        done = self._run(python, "-m", "pip", "install", *options, *missing)
        if not done.status:
            return
        self._notice(f"{self._far.name} cannot download them, so they are sent from here")
        with dependencies.files_for(missing, there) as groups:
            if isinstance(groups, str):
                raise MeshwrightError(
                    f"the Python {there['version']} on {self._far.name} lacks "
                    f"{', '.join(missing)}. Its pip says: {_complaint(done)}. Ours says: {groups}",
                    remedy="Connect this machine to a package index once, or set "
                    "cluster.remote.python to an environment there that has them.",
                )
            for folder, names in groups:
                push(self._far, folder, packages, names)

    def _build(self, python: str, *folder: str) -> Any:
        source = Path(environment_builder.__file__).read_text()
        done = self._succeed("make an environment", python, "-P", "-c", source, *folder)
        return json.loads(done.stdout.splitlines()[-1])

    def _succeed(self, purpose: str, *argv: str) -> FinishedCommand:
        done = self._run(*argv)
        if done.status:
            raise MeshwrightError(
                f"cannot {purpose} on {self._far.name}: {_complaint(done)}",
                remedy="cluster.remote.folder and cluster.remote.python choose where and on what.",
            )
        return done

    def _run(self, *argv: str) -> FinishedCommand:
        return self._far.run(after_setup(self._setup, 'exec "$@"', *argv))


def _complaint(done: FinishedCommand) -> str:
    return last_words(done.stderr.decode(errors="replace"), 1)

"""Run on a far side: make a virtual environment that also sees its parent Python's packages.

It is sent as text, before meshwright is there. It prints what `install` needs to know, as JSON.
"""

import json
import os
import platform
import site
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from typing import Any


def make_environment(folder: Path) -> Path:
    """Make the environment unless it exists, and return its folder of packages."""
    if not (folder / "bin/python").exists():
        (folder / "bin/python").unlink(missing_ok=True)  # The Python that it led to is gone.
        venv.EnvBuilder(symlinks=True).create(folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    parents = [path for path in (*own, *site.getsitepackages()) if os.path.isdir(path)]  # noqa: PTH112
    lines = [f"import site; site.addsitedir({path!a})\n" for path in parents]
    (packages / "parent.pth").write_text("".join(lines))
    return packages


def description() -> dict[str, Any]:
    found = [(each.metadata["Name"], each.version) for each in metadata.distributions()]
    return {
        "installed": dict(reversed(found)),
        "version": sysconfig.get_python_version(),
        "abi": sysconfig.get_config_var("EXT_SUFFIX"),
        "machine": platform.machine(),
        "glibc": platform.libc_ver()[1],
    }


if __name__ == "__main__":
    print(json.dumps(str(make_environment(Path(sys.argv[1]))) if sys.argv[1:] else description()))

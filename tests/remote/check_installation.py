"""Installing on far sides with no internet and no package. `make check-ssh` runs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from beds.ssh import RemoteProject

from meshwright.remote.dependencies import requirements

PYTHONS = Path(os.environ["MESHWRIGHT_FAR_PYTHONS"])


@pytest.fixture
def project(ssh, tmp_path):
    """A far side whose `python3` is 3.6, and whose user has installed nothing."""
    (ssh.folder / "pythons").mkdir(exist_ok=True)
    # The login node's mounts are its own, so the Pythons are copied to where it can see them.
    for name in ("old", "new"):
        if not (ssh.folder / "pythons" / name).exists():
            subprocess.run(["cp", "-a", PYTHONS / name, ssh.folder / "pythons"], check=True)
    (ssh.home / "bin/python3").unlink()
    (ssh.home / "bin/python3").symlink_to(ssh.folder / "pythons/old/bin/python3")
    shutil.rmtree(ssh.home / ".local/lib", ignore_errors=True)
    check = ["mw", "estimate", "--model", "llama-3-8b", "--device", "h100", "--gpus", "8"]
    return RemoteProject(ssh, tmp_path).write({"run": check, "env": {"NAME": "é"}})


def test_our_own_copies_are_sent_to_a_python_like_ours(project):
    project.succeed()
    assert "so they are sent from here" in project.done.stderr
    assert "memory" in project.log().lower()


def test_a_package_that_has_gone_is_sent_again(project):
    project.succeed()
    (package,) = project.bed.home.glob(".meshwright/dependencies/*/lib/*/site-packages/ruamel")
    for folder in package.parent.glob("ruamel*"):
        shutil.rmtree(folder)
    project.succeed()
    assert "adding what its Python lacks: ruamel.yaml" in project.done.stderr


def test_another_python_gets_wheels_from_either_side(project, tmp_path_factory):
    bed, wheels = project.bed, tmp_path_factory.mktemp("wheels")
    python = f"cluster.remote.python={bed.folder}/pythons/new/bin/python"
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    refused = bed.mw("run", "job.yaml", python, cwd=project.folder, env=env)
    assert "the Python 3.13 on box lacks click" in refused.stderr
    # The laptop has no network in the bed, so a folder stands for its package index.
    download = [
        "download",
        "-q",
        "--only-binary=:all:",
        "--python-version=3.13",
        f"--dest={wheels}",
    ]
    subprocess.run([sys.executable, "-m", "pip", *download, *requirements()], check=True)
    bed.mw("run", "job.yaml", python, cwd=project.folder, env=env, check=True)
    assert "memory" in project.log().lower()
    # The same folder, copied over, stands for an index that the far side can reach.
    index = shutil.copytree(wheels, bed.folder / "index", copy_function=shutil.copyfile)
    index.chmod(0o755)
    project.succeed(python, "cluster.remote.folder=online", env={"PIP_FIND_LINKS": str(index)})
    assert "adding what its Python lacks" in project.done.stderr
    assert "sent from here" not in project.done.stderr

"""A job inside a real Apptainer image, under real Slurm. `make check-apptainer` runs it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from beds.bed import wait_until
from beds.jobs import LINGER, Project, shell

PROGRAMS = ("python3", "sh", "cat", "sleep", "setsid", "touch")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Build an image from the system's Python, which has no meshwright and no other package."""
    folder = tmp_path_factory.mktemp("image")
    root, python = folder / "root", Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    unused = shutil.ignore_patterns("test", "config-*")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unused)
    programs = [f"/usr/bin/{name}" for name in PROGRAMS]
    linked = subprocess.check_output(["ldd", *programs, *library.glob("lib-dynload/*")], text=True)
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    (root / "bin").symlink_to("usr/bin")
    (root / "inside").write_text("in the image")
    build = ["apptainer", "build", folder / "image.sif", root]
    subprocess.run(build, check=True, env={"PATH": str(Path(shutil.which("apptainer")).parent)})
    return str(folder / "image.sif")


@pytest.fixture
def cluster(image):
    container = {"runtime": "apptainer", "image": image, "options": ["--no-privs"]}
    return {"nodes": 2, "gpus_per_node": 1, "container": container}


def test_ranks_on_two_nodes_run_in_the_image(slurm, cluster, tmp_path):
    (tmp_path / "code.txt").write_text("frozen")
    run = shell('echo "$RANK $SLURMD_NODENAME $(cat /inside) $(cat code.txt) ${#HUB_TOKEN}"')
    project = Project(slurm, tmp_path).write({"run": run, "gpus": 2}, cluster=cluster)
    project.succeed(env={"HUB_TOKEN": "canary-one"})
    assert [project.log(n) for n in (0, 1)] == [
        f"{n} n{n + 1} in the image frozen 10\n" for n in (0, 1)
    ]
    assert b"canary" not in project.all_files()


def test_a_cancel_reaches_into_the_image(slurm, cluster, tmp_path):
    role = {"run": shell(f"{LINGER}; wait"), "gpus": 2}
    project = Project(slurm, tmp_path).write(role, cluster=cluster)
    run = project.run("--detach")["run_dir"]
    project.wait_until_up(2)
    project.mw("cancel", run, check=True)
    assert slurm.wait_for_end(run)["state"] == "cancelled"
    wait_until(lambda: not project.survivors())

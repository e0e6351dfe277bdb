"""Sites, queues, containers and dry runs. None needs a scheduler."""

import json
import subprocess
from dataclasses import replace

import pytest
from beds.jobs import Project, shell
from hypothesis import given
from hypothesis import strategies as st

from meshwright.backends import find_backend
from meshwright.backends.script import quote
from meshwright.base.errors import InputError
from meshwright.base.launch import Container, Launch, LaunchRole, Target
from meshwright.base.rundir import RunDir
from meshwright.recipe.layers import site_names
from meshwright.recipe.load import load_recipe
from meshwright.runs.start import dry_run
from meshwright.runs.submit import render

LAUNCH = Launch("job", "/code", (LaunchRole("work", ("true",), gpus=8),), (), "nvidia", 2, 4)


@pytest.fixture(autouse=True)
def _outside_any_allocation(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.delenv("PBS_JOBID", raising=False)


@pytest.fixture
def on_site(tmp_path):
    (tmp_path / "job.yaml").write_text("roles: {work: {run: [python, -V]}}")

    def rendered(site, *overrides):
        return dry_run(load_recipe(tmp_path / "job.yaml", overrides, site=site), out=tmp_path)[1]

    return rendered


def directives(submission):
    return [line for line in submission.script.splitlines() if line.startswith(("#PBS", "#SBATCH"))]


@pytest.mark.parametrize(
    ("nodes", "walltime", "queue"),
    [
        (2, "1h", "debug"),
        (3, "30m", "debug-scaling"),
        (9, "1h", "debug-scaling"),
        (10, "1h", "prod"),
        (32, "6h", "prod"),
        (496, "24h", "prod"),
        (4, "48h", "capacity"),
    ],
)
def test_polaris_routes_by_size_and_time(on_site, nodes, walltime, queue):
    submission = on_site("polaris", f"cluster.nodes={nodes}", f"cluster.walltime={walltime}")
    assert submission.queue == queue
    assert f"#PBS -q {queue}" in directives(submission)


@pytest.mark.parametrize(
    "keys",
    [
        "nodes=497",
        "nodes=16 walltime=4h",
        "nodes=8 walltime=2h",
        "walltime=4m",
        "nodes=3 queue=debug",
    ],
)
def test_a_job_that_fits_no_queue_is_refused(on_site, keys):
    with pytest.raises(
        InputError, match=r"(no queue takes|does not take)[\s\S]*debug: 1 to 2 nodes"
    ):
        on_site("polaris", *(f"cluster.{key}" for key in keys.split()))


@pytest.mark.parametrize("key", ["walltime=60", "queues=[{name: a, max_walltime: 60}]"])
def test_a_time_without_a_unit_is_refused_under_slurm_only(on_site, key):
    with pytest.raises(InputError, match="write 60m, or 60s"):
        on_site("slurm-nvidia", f"cluster.{key}")
    assert "#PBS -l walltime=00:10:00" in directives(on_site("polaris", "cluster.walltime=600"))


def test_the_directives_for_polaris(on_site):
    assert directives(on_site("polaris", "cluster.nodes=16", "cluster.account=lab"))[1:] == [
        "#PBS -l select=16:system=polaris",
        "#PBS -l place=scatter",
        "#PBS -l walltime=01:00:00",
        "#PBS -l filesystems=home:eagle",
        "#PBS -q prod",
        "#PBS -A lab",
        "#PBS -r y",
        "#PBS -S /bin/bash",
        "#PBS -j oe",
        "#PBS -o pbs.log",
    ]


def test_the_directives_for_ascend_under_slurm(on_site):
    assert directives(on_site("slurm-ascend", "cluster.nodes=2", "cluster.cpus_per_node=192"))[
        1:
    ] == [
        "#SBATCH --nodes=2",
        "#SBATCH --ntasks-per-node=1",
        "#SBATCH --cpus-per-task=192",
        "#SBATCH --gres=npu:8",
        "#SBATCH --time=01:00:00",
        "#SBATCH --signal=B:USR2@120",
        "#SBATCH --requeue",
        "#SBATCH --open-mode=append",
        "#SBATCH --exclusive",
        "#SBATCH --mem=0",
    ]


@pytest.mark.parametrize(
    ("nodes", "gpus", "keeper"), [(2, 4, "local"), (1, 4, "slurm"), (2, 1, "slurm")]
)
def test_only_an_allocation_that_is_large_enough_is_used(
    nodes, gpus, keeper, monkeypatch, tmp_path
):
    for name, value in (("JOB_ID", 7), ("JOB_NUM_NODES", nodes), ("GPUS_ON_NODE", gpus)):
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert render(replace(LAUNCH, target=Target("slurm")), RunDir(tmp_path)).keeper == keeper


@pytest.mark.parametrize("site", site_names())
def test_every_shipped_site_renders_valid_bash_and_writes_nothing(on_site, site, tmp_path):
    script = on_site(site, "cluster.modules=[cuda/12.4]", "cluster.setup=[ulimit -n 4096]").script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "module load cuda/12.4" in script
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]


@pytest.mark.parametrize("backend", ["slurm", "pbs"])
@pytest.mark.parametrize("account", ["a\n#SBATCH --hold", "a -V", "it's"])
def test_a_value_cannot_become_a_directive(backend, account, tmp_path):
    with pytest.raises(InputError, match=r"cluster\.account"):
        render(replace(LAUNCH, target=Target(backend, account=account)), RunDir(tmp_path))


@given(
    st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])), min_size=1)
)
def test_bash_reads_quoted_words_back_from_one_line(words):
    line = " ".join(map(quote, words))
    assert len(line.splitlines()) == 1
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True).stdout
    assert printed.decode().split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("runtime", "wanted"),
    [
        ("apptainer", ["apptainer", "--nv", "--bind=/data:/data", "--bind=/code:/code", "image"]),
        ("pyxis", ["--container-image=image"]),
        ("docker", ["docker", "--gpus=all", "--env=SLURM_PROCID", "--volume=/private:/private"]),
        ("podman", ["podman", "--device=nvidia.com/gpu=all", "--env=CUDA_VISIBLE_DEVICES"]),
    ],
)
def test_the_agent_starts_inside_the_container(runtime, wanted, tmp_path):
    target = Target("slurm", container=Container(runtime, "image", ("/data:/data",)))
    attempt, private = RunDir(tmp_path).attempt(1), tmp_path / "/private"
    [argv] = find_backend("slurm").launchers(replace(LAUNCH, target=target), attempt, private)
    assert argv[:2] == ["srun", "--nodes=2"]
    assert set(wanted) <= set(argv[: argv.index("python3")])


def container_command(run, runtime, vendor="nvidia", **keys):
    target = Target("slurm", container=Container(runtime, "image", **keys))
    launch = replace(LAUNCH, target=target, vendor=vendor)
    return " ".join(find_backend("slurm").launchers(launch, run.attempt(1), None)[0])


@pytest.mark.parametrize(
    ("runtime", "uid", "wanted"),
    [
        ("docker", 1000, "--ulimit=memlock=-1"),
        ("podman", 0, "--ulimit=memlock=-1"),
        ("podman", 1000, "--ulimit=memlock=4096"),
    ],
)
def test_a_container_gets_rdma(runtime, uid, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: uid)
    monkeypatch.setattr("resource.getrlimit", lambda _: (64, 4096))
    command = container_command(RunDir(tmp_path / "dry"), runtime)
    assert f"--device=/dev/infiniband {wanted}" in command
    assert ("keep-id" in command) == (runtime == "podman" and uid != 0)
    monkeypatch.setattr("meshwright.backends.containers._RDMA_DEVICES", str(tmp_path / "rdma"))
    assert "memlock" not in container_command(RunDir(tmp_path), runtime)
    (tmp_path / "rdma").mkdir()
    assert wanted in container_command(RunDir(tmp_path), runtime)


@pytest.mark.parametrize("runtime", ["docker", "podman", "apptainer", "pyxis"])
def test_a_container_gets_ascends_driver_once(runtime, tmp_path):
    mounts = ("/opt/hccn.conf:/etc/hccn.conf",)
    command = container_command(RunDir(tmp_path / "dry"), runtime, "ascend", mounts=mounts)
    assert "/usr/local/Ascend/driver:/usr/local/Ascend/driver:ro" in command
    assert command.count("/etc/hccn.conf") == 1


def test_a_container_gets_secrets_by_name_only(local, tmp_path):
    docker = tmp_path / "bin" / "docker"
    docker.parent.mkdir()
    docker.write_text(
        """#!/bin/bash
        echo "$@" >"$0.args"
        for ((; $#; )); do
            case $1 in --env=*) name=${1#*=}; kept+=("$name=${!name}");; image) break;; esac; shift
        done
        exec env -i "PATH=$PATH" "${kept[@]}" "${@:2}"
        """
    )
    docker.chmod(0o755)
    cluster = {"container": {"runtime": "docker", "image": "image"}}
    project = Project(local, tmp_path).write(
        {"run": shell("echo ${#HUB_TOKEN} $OTHER")}, cluster=cluster
    )
    env = {
        "PATH": f"{docker.parent}:{local.env['PATH']}",
        "HUB_TOKEN": "canary-value",
        "OTHER": "x",
    }
    project.succeed(env=env)
    assert project.log() == "12\n"
    assert "canary" not in docker.with_suffix(".args").read_text()


def test_a_dry_run_prints_the_script_that_is_submitted(pbs, tmp_path):
    project = Project(pbs, tmp_path).write({"run": ["true"]})
    dry = json.loads(project.mw("run", "job.yaml", "--dry-run", "--json", check=True).stdout)
    real = project.succeed()
    sent = (pbs.folder / "jobs/1001/script").read_text()
    dry_id = dry["run_dir"].rpartition("/")[2]
    assert dry["script"].replace(dry_id, real["id"]) == sent

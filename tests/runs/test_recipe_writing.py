"""`mw init --from`: the recipe starts a user's job as its own launcher expects."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from meshwright import InputError, read_job, write_recipe_for
from meshwright.cli import main
from meshwright.recipe.load import load_recipe

TRAINER = "train.py --model_name_or_path Qwen/Qwen3-4B --per_device_train_batch_size 2"
VERL = "python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=Qwen/Qwen3-4B"
PROGRAM = """\
import os
for step in range(1, 4):
    print({"loss": 1 / step, "learning_rate": 1e-5, "epoch": step / 3}, flush=True)
print("task", os.environ.get("SLURM_PROCID"), "of", os.environ.get("SLURM_NTASKS"))
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe_for(text, name="job.sh", **flags):
    Path(name).write_text(text)
    recipe = load_recipe(write_recipe_for(name, **flags)[0], ()).recipe
    return recipe, recipe.roles["train"]


def test_a_launcher_runs_once_on_each_of_the_jobs_nodes():
    recipe, role = recipe_for(f"torchrun --nnodes 2 --nproc_per_node 4 {TRAINER}")
    assert (recipe.cluster.nodes, recipe.cluster.gpus_per_node) == (2, 4)
    assert (role.per, role.gpus, recipe.log.dialect) == ("node", 8, "hf-trainer")
    assert read_job("recipe.yaml").read["global_batch"] == 16


@pytest.mark.parametrize(("start", "ray"), [("", True), ("ray start --head\n", False)])
def test_an_rl_job_runs_once_and_gets_ray_unless_it_starts_it(start, ray):
    recipe, role = recipe_for(f"{start}{VERL} trainer.nnodes=2")
    assert (role.gpus, role.ray, recipe.log.dialect) == (16, ray, "verl")
    assert role.per == ("job" if ray else "node")


def test_a_config_gets_its_engines_program_and_needs_no_known_model():
    text = "base_model: /private/ours\nsequence_len: 1024\n"
    _, role = recipe_for(text, "job.yaml", gpus=4, arguments=["-x"])
    assert (role.run, role.gpus) == (("python3", "-m", "axolotl.cli.train", "job.yaml", "-x"), 4)


@pytest.mark.parametrize(("time", "seconds"), [("90", 5400), ("1-12", 129600), ("1:30:00", 5400)])
def test_a_batch_scripts_directives_become_the_cluster(time, seconds):
    directives = ["-N 4", "--gres=gpu:a100:4", f"-t {time}", "-A lab", "--qos=high", "-o out.log"]
    head = "".join(f"#SBATCH {each}\n" for each in directives)
    recipe, role = recipe_for(f"{head}srun torchrun --nnodes 4 --nproc_per_node 4 {TRAINER}")
    cluster = recipe.cluster
    assert (cluster.backend, cluster.nodes, cluster.gpus_per_node) == ("slurm", 4, 4)
    assert (cluster.walltime, cluster.account, cluster.gres) == (seconds, "lab", "gpu:a100")
    assert (cluster.options, role.gpus) == (("--qos=high",), 16)
    assert read_job("recipe.yaml").read["gpus"] == 16


def batch_recipe(prefix, *directives):
    head = "".join(f"#{prefix} {each}\n" for each in directives)
    return recipe_for(f"{head}torchrun --nnodes 2 --nproc_per_node 4 {TRAINER}")[0]


@pytest.mark.parametrize("time", ["0", "UNLIMITED"])
def test_slurms_other_directives_are_passed_on(time):
    others = ["-q debug", "-x bad01", '--comment="my job"', "--exclusive", "--array=1-4"]
    cluster = batch_recipe("SBATCH", "-N 2", "--gres=gpu:4", f"-t {time}", *others).cluster
    assert cluster.options == (
        "--qos=debug",
        "--exclude=bad01",
        '--comment="my job"',
        "--exclusive",
    )
    assert (cluster.walltime, cluster.device) == (None, "h100")
    assert "--array." in Path("recipe.yaml").read_text()


@pytest.mark.parametrize(("time", "seconds"), [("01:30:00", 5400), ("30:00", 1800), ("90", 90)])
def test_a_pbs_script_keeps_its_account_resources_and_time(time, seconds):
    lists = ["-l select=2:ngpus=4:system=polaris", f"-l walltime={time},filesystems=home:eagle"]
    cluster = batch_recipe("PBS", *lists, "-A lab", "-q prod", "-W group_list=x", "-V").cluster
    assert (cluster.backend, cluster.account, cluster.queue) == ("pbs", "lab", "prod")
    assert (cluster.walltime, cluster.select) == (seconds, "ngpus=4:system=polaris")
    assert cluster.resources == {"filesystems": "home:eagle"}
    assert cluster.options == ("-W group_list=x",)


def test_a_script_that_submits_another_asks_for_no_allocation():
    Path("inner.sh").write_text(f"#SBATCH -N 2\ntorchrun --nnodes 2 --nproc_per_node 4 {TRAINER}")
    recipe, role = recipe_for("sbatch inner.sh")
    assert (recipe.cluster.backend, role.gpus) == ("local", 0)


def test_an_argument_that_is_not_utf_8_leaves_no_recipe():
    done = CliRunner().invoke(main, ["init", "--", "python", "caf\udce9.py"])
    assert done.exit_code == 2 and not Path("recipe.yaml").exists()


def test_a_site_is_drafted_into_a_folder(monkeypatch):
    monkeypatch.setattr("meshwright.backends.survey.draft_site", lambda: "cluster: {}")
    assert CliRunner().invoke(main, ["init", "--site", "."]).exit_code == 0
    assert Path("site.yaml").read_text() == "cluster: {}"


def test_what_starts_no_job_is_refused():
    with pytest.raises(InputError, match="no training job"):
        recipe_for("echo hello")
    assert not Path("recipe.yaml").exists()
    assert CliRunner().invoke(main, ["init", "--gpus", "2"]).exit_code == 2


def test_the_recipe_runs_the_script_from_its_own_folder(local, tmp_path):
    Path("train.py").write_text(PROGRAM)
    Path("job.sh").write_text(f'{sys.executable} {TRAINER} "$@"\n')
    made = CliRunner().invoke(main, ["init", "recipes/r.yaml", "--from", "job.sh", "--", "--bf16"])
    assert made.exit_code == 0, made.output
    assert local.mw("run", "recipes/r.yaml", cwd=tmp_path).returncode == 0
    run = next(tmp_path.rglob("launch.json")).parent
    report = json.loads(CliRunner().invoke(main, ["report", str(run), "--json"]).stdout)
    assert (report["dialect"], report["steps"]) == ("hf-trainer", 3)


def test_a_batch_scripts_own_srun_starts_its_tasks_in_our_allocation(slurm, tmp_path):
    Path("train.py").write_text(PROGRAM)
    head = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=2\n#SBATCH --gres=gpu:2\n"
    recipe_for(f"{head}srun {sys.executable} {TRAINER}\n")
    overrides = [f"cluster.{key}={value}" for key, value in slurm.cluster.items()]
    done = slurm.mw("run", "recipe.yaml", "cluster.device=cpu", *overrides, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (log,) = tmp_path.glob("runs/*/attempts/1/logs/train.0.log")
    assert all(f"task {rank} of 4" in log.read_text() for rank in range(4))

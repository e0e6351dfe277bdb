import json
import re

import pytest
from assets.repositories import commit, git
from beds.ray import require_ray
from examples.using import document, log, refusal, rehearsal, role, run, stored

RECIPE = "examples/maxtext-amd.yaml"
STAND_IN_JAX = """
import os, types
def initialize(**options):
    os.environ["JOINED"] = "{process_id}/{num_processes}".format(**options)
distributed = types.SimpleNamespace(initialize=initialize)
"""
STAND_IN_MAXTEXT = """
import json, os, sys
print(json.dumps({"name": __name__, "branch": BRANCH, "argv": sys.argv[1:], **os.environ}))
"""


@pytest.mark.parametrize(
    ("mode", "per", "ray"),
    [("", "node", False), ("roles.train.per=gpu", "gpu", False), ("cluster.ray=1", "node", True)],
)
def test_the_modes_differ_in_processes_and_not_in_settings(home, mode, per, ray):
    def settings(rehearsed):
        return [
            word for word in role(rehearsed, "train")["argv"] if rehearsed["run_dir"] not in word
        ]

    rehearsed = rehearsal("maxtext-amd", mode)
    assert (role(rehearsed, "train")["per"], rehearsed["launch"]["target"]["ray"]) == (per, ray)
    assert settings(rehearsed) == settings(rehearsal("maxtext-amd"))
    assert "#SBATCH --gres=gpu:8" in rehearsed["script"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("cluster.ray=maybe", "true or false"),
        ("roles.train.per=1", "gpu"),
        ("model=llama-3-70", "llama-3-70b"),
        ("-e XLA_DUMP=yes", "vars.dump.yes"),
        ("-- _env_NODE_RANK=0", "NODE_RANK"),
        ("-- _env_A-B=1", "A-B"),
        ("-- ici_tensor_parallelism=x", "ici_tensor_parallelism"),
        ("roles.train.settings.base_output_directory=${env:NO_SUCH_FOLDER}", "NO_SUCH_FOLDER"),
    ],
)
def test_a_mistake_is_refused_and_never_read_as_off(home, words, said):
    assert said in refusal(f"run {RECIPE} --dry-run {words}")


def test_the_command_line_drives_derived_settings_and_beats_the_shell(home, monkeypatch):
    def flags(words):
        return rehearsal("maxtext-amd", words)["launch"]["env"]["XLA_FLAGS"]

    assert "dump" not in flags("") and "dump" in flags("-- '_env_XLA_DUMP=\"1\"'")
    monkeypatch.setenv("XLA_DUMP", "1")
    assert "dump" in flags("") and "dump" not in flags("-- _env_XLA_DUMP=0")


def test_the_manuals_additions_replace_our_defaults(home):
    extra = ["enable_checkpointing=true", "base_output_directory=/shared/a", "profiler=xplane"]
    argv = role(rehearsal("maxtext-amd", f"-- {' '.join(extra)}"), "train")["argv"]
    names = tuple(word.partition("=")[0] + "=" for word in extra)
    assert [word for word in argv if word.startswith(names)] == extra


def test_a_models_own_keys_lie_between_the_recipe_and_the_command_line(home):
    sizes = ["", "model=Mixtral-8x7B", "model=mixtral-8x7b cluster.nodes=3"]
    assert [rehearsal("maxtext-amd", words)["launch"]["nodes"] for words in sizes] == [4, 2, 3]


def test_a_held_job_runs_one_commit_of_a_branch_with_a_gpu_for_each_process(home, slurm, tmp_path):
    fork, main = tmp_path / "fork", "src/maxtext/trainers/pre_train/train.py"
    commit(fork, {main: "BRANCH = 0" + STAND_IN_MAXTEXT, "src/jax.py": STAND_IN_JAX})
    git(fork, "switch", "--create", "patch")
    revision = commit(fork, {main: "BRANCH = 1" + STAND_IN_MAXTEXT})
    asset = {"git": str(fork), "revision": "patch", "subfolder": "src", "pythonpath": True}
    words = [f"assets.maxtext={json.dumps(asset)}", "model=llama-3-8b", "roles.train.per=gpu"]
    words += ["cluster={nodes: 2, gpus_per_node: 2, options: [--hold]}", "checks.gpus.run=[true]"]
    words += ["--detach", "--", "steps=3", "_env_HF_TOKEN='canary-0123456789'"]
    run_dir, said = run(slurm, "maxtext-amd", *words, env={"NNODES": "0", "NODE_RANK": "0"})
    commit(fork, {main: "BRANCH = 2" + STAND_IN_MAXTEXT})
    slurm.run("scontrol", "release", slurm.status(run_dir)["job_id"], check=True)
    assert slurm.wait_for_end(run_dir)["state"] == "succeeded"
    for rank in range(4):
        seen = json.loads(log(run_dir, f"train.{rank}"))
        assert (seen["name"], seen["branch"], seen["JOINED"]) == ("__main__", 1, f"{rank}/4")
        assert (seen["NNODES"], seen["NODE_RANK"]) == ("2", str(rank // 2))
        assert (seen["JAX_LOCAL_DEVICE_IDS"], seen["PYTHONUNBUFFERED"]) == (str(rank % 2), "1")
        assert seen["argv"][0] == "hardware=gpu" and seen["argv"][-1] == "steps=3"
        assert f'base_output_directory="{run_dir}/files/train"' in seen["argv"]
        assert seen["HF_TOKEN"] == "[redacted]"
    record = json.loads((run_dir / "recipe.json").read_text())
    assert record["assets"]["maxtext"]["revision"] == revision
    assert "canary" not in said and b"canary" not in stored(run_dir)


def test_a_node_that_fails_its_check_is_named_and_keeps_its_other_processes(home, slurm):
    words = ["model=llama-3-8b", "cluster={nodes: 2, gpus_per_node: 2}"]
    words += ['checks.gpus.run=[sh, -c, "test $(hostname) = n1"]']
    with slurm.popen("sleep", "300") as bystander:
        run_dir, said = run(slurm, "maxtext-amd", *words, status=1)
        assert bystander.poll() is None
        slurm.send_signal(bystander, 9)
    assert "check-gpus" in said and "n2" in said
    assert not list(run_dir.glob("attempts/1/logs/train.*"))


@pytest.mark.parametrize(
    ("mode", "share"),
    [("roles.train.per=node", 2), ("roles.train.per=gpu", 1), ("cluster.ray=true", 2)],
)
@pytest.mark.slow
def test_the_small_one_trains_alike_in_each_mode_under_slurm(home, slurm, mode, share):
    if "ray" in mode:
        require_ray()
    run_dir, _ = run(slurm, "small/maxtext-amd", "cluster.backend=slurm", mode)
    for rank in range(4 // share):
        assert f"process {rank} has {share} of 4 devices" in log(run_dir, f"train.{rank}")
    losses = re.findall(r"loss: (\S+)", log(run_dir, "train.0"))
    assert (losses[0], losses[-1]) == ("5.545", "1.610")
    report = document("report --window 5:14")
    assert (report["steps"], report["global_batch"]) == (15, 8)

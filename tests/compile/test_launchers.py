"""A command that starts its own launcher runs as often as it expects, or not at all."""

import json
import os
import sys
from pathlib import Path

import pytest
from beds.jobs import Project
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipe.writing import compiled, refusal, scratch, write  # noqa: F401

from meshwright.compile.compiler import compile_recipe
from meshwright.recipe.load import load_recipe

SPAWN = "import torch.multiprocessing as mp\ndef main():\n    mp.spawn(work, nprocs=n)\n"
MULTIPLIED = [
    "torchrun --nproc_per_node 2 x.py",
    "torchrun --nproc_per_node=1 x.py",
    "set -e # don't stop\nA=1 \\\n  exec /opt/bin/torchrun \\\n  x.py 2>&1 | tee log",
    'RUN="python -u -m torch.distributed.run --nproc_per_node 8"\n$RUN x.py',
    'CMD=(\n  accelerate launch # the launcher\n  x.py\n)\n"${CMD[@]}"',
    "${LAUNCHER:-deepspeed} x.py",
    'export CMD="torchrun x.py"; CMD+=" --lr 1"; eval "$CMD"',
    "$(which torchrun) x.py",
    'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\nsource "$HERE/lib/go.sh"',
    '. "$(git rev-parse --show-toplevel)/lib/go.sh"',
    "cd lib && ./go.sh",
    'source lib/functions.sh\nlaunch "$@"',
    'function go { "$@"; }\ngo mpirun -np 4 x',
    "if [ $N -gt 1 ]; then L=torchrun; else L=python; fi\n$L x.py",
    'if [ -z "$RANK" ]; then RANK=0; fi\ntorchrun --node_rank $RANK x.py',
    "case $1 in\n  one) python x.py ;;\n  *) nohup timeout 1h torchrun x.py & ;;\nesac",
    "for lr in 1 2; do conda run -n lab torchrun x.py; done",
    "bash <<EOF\ntorchrun x.py\nEOF",
    "cat <<'EOF'\nit's text\nEOF\nsrun x",
    "id=$(sbatch --parsable job.sbatch)",
    "python3 -m verl.trainer.main_ppo a=1",
    "python lib/spawns.py",
    "python -m lib.runs",
    "python -c 'import os; os.system(\"torchrun x.py\")'",
]
HARMLESS = [
    "# torchrun x.py\necho torchrun x.py; echo 'a; torchrun' \"b | mpirun x\"",
    "pip install deepspeed; python x.py --launcher torchrun",
    "env A=1 python x.py deepspeed",
    "command -v torchrun; torchrun --help",
    "cat >notes <<EOF\ntorchrun x.py\nEOF",
    "case $1 in\n  deepspeed) python x.py ;;\nesac",
    "source lib/functions.sh; python x.py",
    'if [ -z "$LOCAL_RANK" ]; then exec torchrun $0; fi; python x.py',
    '[ -n "${LOCAL_RANK:-}" ] && exec python x.py\ntorchrun x.py',
    'python x.py; if [ "$RANK" = 0 ]; then sbatch eval.sbatch; fi',
    "export CUDA_VISIBLE_DEVICES=$LOCAL_RANK; torchrun --standalone x.py",
    "python lib/relaunches.py",
    "source train.sh",
]
LIBRARY = {
    "go.sh": "#!/bin/bash\ntorchrun x.py\n",
    "functions.sh": 'launch() {\n  torchrun "$@"\n}\n',
    "spawns.py": f"{SPAWN}if __name__ == '__main__':\n    main()\n",
    "runs.py": """
        import sys
        from subprocess import run
        command = [sys.executable, "-m", "torch.distributed.run"] + sys.argv[1:]
        run(command, check=True)
    """,
    "relaunches.py": """
        import os, subprocess
        def evaluate():
            subprocess.run(["sbatch", "eval.sbatch"])
        if "LOCAL_RANK" not in os.environ:
            os.execvp("torchrun", ["torchrun", __file__])
        if os.environ["RANK"] == "0":
            evaluate()
    """,
}


def recipe_for(script, **role):
    write(script, "train.sh")
    for name, text in LIBRARY.items():
        write(text, f"lib/{name}")
    return {"roles": {"a": {"gpus": 2, "run": ["bash", "train.sh"]} | role}}


@pytest.mark.parametrize("script", MULTIPLIED)
def test_a_script_that_starts_a_launcher_is_refused_for_each_gpu(script):
    recipe = recipe_for(script)
    assert "for each GPU" in refusal(compiled, recipe)
    assert not compiled(recipe, "roles.a.per=node").notices
    assert not compiled(recipe, "roles.a.gpus=1").notices


@pytest.mark.parametrize("script", HARMLESS)
def test_a_script_that_expects_to_be_a_rank_passes(script):
    assert not compiled(recipe_for(script)).notices


def test_the_refusal_names_the_script_and_the_line():
    said = refusal(compiled, recipe_for("echo\n\ntorchrun x.py", per="gpu"))
    assert "job.yaml:1: train.sh starts torchrun (line 3)" in said


def test_a_script_in_another_encoding_is_searched_too():
    recipe = recipe_for("")
    Path("train.sh").write_bytes("# caf\u00e9\ntorchrun x.py".encode("latin-1"))
    assert "starts torchrun (line 2)" in refusal(compiled, recipe)


def test_a_branch_that_is_not_taken_can_be_vouched_for():
    recipe = recipe_for("if [ $1 = many ]; then torchrun x.py; fi")
    assert "set `per: gpu`" in refusal(compiled, recipe)
    assert "warning" in compiled(recipe, "roles.a.per=gpu").notices[0]


def test_a_submission_is_not_made_for_each_node_either():
    recipe = recipe_for("qsub job.pbs", per="node")
    assert "one qsub for each node" in refusal(compiled, recipe, "cluster.nodes=2")


@pytest.mark.parametrize("script", ["deepspeed --num_gpus 2 x", "CUDA_VISIBLE_DEVICES=0 mpirun x"])
def test_a_launcher_that_ignores_its_mask_is_pointed_out(script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert "devices of its own choice" in compiled(recipe_for(script, per="node")).notices[0]


PIECES = [*"\"'`(){}\n ;\\|&#", "$(", "${", "<<E", "f()", "f", "A=$A$A", "A=(", "$A", "if", "fi"]
PIECES += ["eval", "source train.sh", "env", "bash -c", "python -c", "cd", "touch ran", "\x7f"]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=30), st.sampled_from(["", " "]))
def test_any_text_is_read_to_an_end_and_never_run(pieces, separator):
    assert compiled(recipe_for(separator.join(pieces)))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("command", "per", "gpus"),
    [
        ("python x.py", "gpu", 1),
        ("env X=1 python -m torch.distributed.run --nproc-per-node=3 x.py -n 5", "node", 3),
        ("X=1 accelerate launch --num_processes 2 x.py", "node", 2),
        ("deepspeed x.py", "node", 1),
        ("bash train.sh", "node", 4),
        ("mpirun -np 2 python x.py", "job", 2),
        ("srun -n8 python x.py", "job", 0),
        ("sbatch x", "job", 0),
        ("qsub x", "job", 0),
    ],
)
def test_init_writes_a_recipe_that_passes_preflight(mw, monkeypatch, command, per, gpus):
    write("N=4\ntorchrun --nproc_per_node $N x.py", "train.sh")
    write("", "x.py")
    for program in ("python", "deepspeed"):
        write("#!/bin/sh", f"bin/{program}").chmod(0o755)
    monkeypatch.setenv("PATH", f"bin:{os.environ['PATH']}")
    mw("init", "--", *command.split(), check=True)
    [role] = compile_recipe(load_recipe("recipe.yaml"), rehearsal=True).launch.roles
    assert (role.per, role.gpus) == (per, gpus)
    assert " ".join(role.argv).endswith(command)


def test_init_submits_once_and_passes_no_rank_on(mw, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    write('#!/bin/sh\necho "${RANK-no} ${CUDA_VISIBLE_DEVICES-no}" >>sent', "sbatch").chmod(0o755)
    mw("init", "--", "./sbatch", "x", check=True)
    mw("run", "recipe.yaml", check=True)
    assert Path("sent").read_text() == "no no\n"


def test_init_of_torchrun_on_two_nodes_gives_one_job(loopback, tmp_path):
    write("import os\nopen(f\"rank{os.environ['RANK']}of{os.environ['WORLD_SIZE']}\", 'x')", "x.py")
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --node_rank=0"
    command = f"{torchrun} --master_addr head --nproc_per_node 2 x.py".split()
    loopback.mw("init", "--", *command, cwd=tmp_path, check=True)
    loopback.mw("run", "recipe.yaml", cwd=tmp_path, check=True)
    assert sorted(path.name for path in tmp_path.glob("rank*")) == [f"rank{n}of4" for n in range(4)]


@pytest.mark.parametrize(
    ("prefix", "state"),
    [
        ("", "failed"),
        ("[ $RANK = 1 ] ||", "succeeded"),
        ("HIP_VISIBLE_DEVICES=$RANK", "succeeded"),
    ],
)
def test_a_hidden_launcher_is_stopped_if_ranks_start_it_on_the_same_devices(
    local, tmp_path, prefix, state
):
    write(f"#!/bin/sh\nsleep {30 if state == 'failed' else 1}\n", "torchrun").chmod(0o755)
    write("./torchrun", "launcher.txt")
    write(f"{prefix} $(cat launcher.txt) x.py", "train.sh")
    status = Project(local, tmp_path).write({"gpus": 2, "run": ["bash", "train.sh"]}).run()
    assert status["state"] == state
    assert ("have each started torchrun" in json.dumps(status)) == (state == "failed")

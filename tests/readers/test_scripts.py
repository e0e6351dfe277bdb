"""Scripts are read into commands and settings, and what cannot be known says why."""

import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from meshwright.base.errors import InputError
from meshwright.readers.reading import read_command, read_script

TOKEN = "hf_" + "aB3" * 12


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def read(text, *arguments, env=None, **machine):
    return read_script(write("train.sh", text), arguments, env=env or {}, **machine)


def job_in(reading):
    [job] = [command for command in reading.commands if command.program.endswith("train.py")]
    return job


def job(text, *arguments, **options):
    return job_in(read(text, *arguments, **options))


def values(command):
    return {setting.name: setting.value for setting in command.settings}


def test_a_setting_has_the_file_and_line_that_define_its_value():
    write("models/7b.sh", "\nX=1\nARGS=(\n  --layers 32\n)\n")
    command = job("""
        TP=${TP:-8}
        GBS=$((TP * 4))
        source "$(dirname "$0")/models/7b.sh"
        python train.py --tp $TP "${ARGS[@]}" \\
          --gbs=$GBS --bf16 --ramp 1 2 +a.b=[1,2] c=
    """)
    assert [(s.name, s.value, str(s.file), s.line, s.variable) for s in command.settings] == [
        ("--tp", "8", "train.sh", 1, "TP"),
        ("--layers", "32", "models/7b.sh", 3, "ARGS"),
        ("--gbs", "32", "train.sh", 2, "GBS"),
        ("--bf16", True, "train.sh", 5, ""),
        ("--ramp", ["1", "2"], "train.sh", 5, ""),
        ("a.b", "[1,2]", "train.sh", 5, ""),
        ("c", "", "train.sh", 5, ""),
    ]


def test_the_caller_gives_variables_and_arguments():
    command = job('python train.py --tp ${TP:-8} --pp $1 "${@:2}"', "2", "--x", env={"TP": "4"})
    assert values(command) == {"--tp": "4", "--pp": "2", "--x": True}


@pytest.mark.parametrize(
    ("prelude", "line", "cause"),
    [
        ("N=$(cat hosts | wc -l)\nTP=$((N * 2))", 1, "file is read"),
        ("TP=1\nif [ -d /ckpt ]; then TP=2; fi", 2, "tests a file"),
        ("TP=1\nprobe || TP=2", 2, "`probe` succeeds"),
        ("TP=1\nls /x && TP=2", 2, "`ls` succeeds"),
        ("case $(hostname) in a*) TP=1;; *) TP=2;; esac", 1, "`hostname`"),
        ("TP=1\nfor h in $(hosts); do TP=$((TP + 1)); done", 2, "`hosts`"),
        ("TP=1; A=1; B=1\nwhile probe; do TP=$A; A=$B; B=2; done", 2, "`probe`"),
        ("f() { TP=1; probe && return; TP=2; }\nf", 1, "`probe`"),
        ("for TP in 1 2; do if probe; then break; fi; done", 1, "`probe`"),
        ("if probe; then f() { TP=1; }; else f() { TP=2; }; fi\nf", 1, "`probe`"),
        ('TP=1\n[ -z "$(which srun)" ] && TP=2', 2, "installed"),
        ("TP=<your degree>", 1, "placeholder"),
        ("read -r TP", 1, "`read`"),
        ("L=($(list) 4)\nTP=${L[1]}", 1, "`list`"),
        ("TP=$((RANDOM % 8))", 1, "run time"),
        ("TP=$((8 / 0))", 1, "arithmetic"),
        ("TP=$((NODES * 8))", 1, "$NODES is not set"),
        ("TP=$1", 1, "$1 is not given"),
        ("source /cluster/settings.sh", 2, "settings.sh was not found"),
    ],
)
def test_what_only_running_could_give_is_unknown_with_its_line_and_cause(prelude, line, cause):
    command = job(f"{prelude}\npython train.py --tp $TP --pp 2")
    setting = command.get("--tp")
    assert setting.value is None
    assert setting.unknown.line == line
    assert cause in setting.unknown.cause
    assert command.get("--pp").value == "2"


@pytest.mark.parametrize(
    "adding",
    [
        'A="--tp 4"; if probe; then A="$A --recompute full"; fi; A="$A --pp 2"; set -- $A',
        'A=(--tp 4); if probe; then A+=(--recompute full); fi; set -- "${A[@]}" --pp 2',
        'if probe; then R="--recompute full"; else R=""; fi; set -- --tp 4 $R --pp 2',
        "R=$(probe); set -- --tp 4 ${R:+--recompute $R} --pp 2",
    ],
)
def test_a_flag_under_an_unknown_condition_is_doubtful_and_leaves_the_others_known(adding):
    command = job(f'{adding}\npython train.py "$@"')
    assert values(command) == {"--tp": "4", "--recompute": None, "--pp": "2"}
    assert command.get("--recompute").doubtful


@pytest.mark.parametrize(
    "guard",
    [
        "if [ ! -f data.bin ]; then echo no data; exit 1; fi",
        '[ -z "$WANDB_API_KEY" ] && { echo set it; exit 1; }',
        'ADDR=${ADDR:-}\nif [ -z "$ADDR" ]; then exit 1; fi',
        ': "${DATA:?give DATA}"',
        "set -eou pipefail; [ $# = 0 ] || TP=1",
        "K=${K:-}; need() { [[ -n ${!1:-} ]] || exit 1; }; need K",
        "if ! { probe || probe; }; then exit 1; fi",
        "a | b | c\nd\ne",
        "if [ $# -lt 1 ]; then echo usage; exit; fi",
        "cd /cluster/code || exit 1; mkdir -p out && cd out",
        "n=$(nvidia-smi topo -m | grep -o 'NV[0-9]*' | wc -l); [ $n -gt 0 ] && V=1 || V=0",
        'source ~/.bashrc; eval "$(conda shell.bash hook)"; conda activate x; module load cuda',
        "until ping -c1 head; do sleep 1; done",
        "for i in $(seq 600); do ray status && break; sleep 1; done",
        "while true; do n=$((n + 1)); sleep 60; done &",
        'if [ "$RANK" != 0 ]; then ray start --block; exit; fi',
        ": <<END\nit's ${prose\nEND",
    ],
)
def test_an_everyday_guard_leaves_the_job_readable(guard):
    reading = read(f"TP=4\n{guard}\npython train.py --tp $TP")
    assert values(job_in(reading)) == {"--tp": "4"}
    assert not reading.stopped
    assert not reading.gaps


def test_a_chain_keeps_what_its_earlier_links_set():
    command = job("python prepare.py && TP=2 && python train.py --tp $TP")
    assert values(command) == {"--tp": "2"}
    assert "`prepare.py` succeeds" in command.condition.cause


def test_a_script_that_is_sure_to_give_up_says_where():
    reading = read("TP=3\nif ((8 % TP)); then exit 1; fi\npython train.py")
    assert not reading.commands
    assert str(reading.stopped) == "train.sh:2: the script exits here with status 1"


@pytest.mark.parametrize("broken", ["if true; then", "echo 'open", "fi", "A=(1", "X=)"])
def test_a_syntax_error_stops_the_reading_at_its_line(broken):
    reading = read(f"python first.py\n{broken}\npython train.py\n")
    assert [command.program for command in reading.commands] == ["first.py"]
    assert reading.stopped.line == 2
    assert "not valid bash" in reading.stopped.cause


def test_a_broken_continuation_ends_the_command_as_in_bash():
    assert values(job("python train.py --a 1 \\\n  # --b 2 \\\n  --c 3")) == {"--a": "1"}


@pytest.mark.parametrize(
    ("launch", "wrappers", "nodes", "processes"),
    [
        ("torchrun --nnodes=2 --nproc-per-node 8 --standalone", "torchrun", 2, 16),
        ("python -u -m torch.distributed.launch --nproc_per_node=4 --use_env", "torchrun", None, 4),
        ("deepspeed --num_nodes 3 --num_gpus=4", "deepspeed", 3, 12),
        ("deepspeed --include localhost:0,1,2", "deepspeed", None, None),
        ("accelerate launch --multi_gpu --num_machines 2 --num_processes 16", "accelerate", 2, 16),
        ("mpirun -np 16 -npernode 8 -mca pml ob1 -x A=1 python", "mpirun", 2, 16),
        ("srun -l -N2 --ntasks-per-node 4 --container-image=x.sqsh python", "srun", 2, 8),
        ("srun -N 4 -n 4 torchrun --nnodes 4 --nproc_per_node 2", "srun torchrun", 4, 8),
        (
            "ray job submit --address=x --runtime-env-json '{}' -- python3",
            "ray job submit",
            None,
            None,
        ),
        ("docker run --rm -it --gpus all -v a:b image:1 python", "docker", None, None),
        ("apptainer exec --nv -B /a x.sif env A=1 nohup python", "apptainer env nohup", None, None),
        ("/opt/bind-cores torchrun --nproc_per_node 2", "bind-cores torchrun", None, 2),
        ("uv run --with deepspeed --no-sync", "uv", None, None),
        ("$PROFILER timeout 1h numactl -N 0 $HOME/bin/python3.11", "timeout numactl", None, None),
    ],
)
def test_wrappers_are_taken_off_and_give_nodes_and_processes(launch, wrappers, nodes, processes):
    command = job(f"{launch} train.py --tp 2 2>&1 | tee -a log")
    assert values(command) == {"--tp": "2"}
    assert " ".join(wrapper.name for wrapper in command.wrappers) == wrappers
    assert (command.nodes and command.nodes.value) == nodes
    assert (command.processes and command.processes.value) == processes


def test_slurm_variables_follow_from_the_directives_through_a_container_and_a_shell():
    write("inner.sh", 'exec torchrun --nnodes $SLURM_NNODES --nproc_per_node $GPUS "$@"')
    command = job(
        """
        #!/bin/bash
        #SBATCH -N 4   # --nodes=9
        ##SBATCH --nodes=8
        #SBATCH --gres=gpu:h100:8 --ntasks-per-node=1
        export GPUS=$SLURM_GPUS_ON_NODE
        #SBATCH --nodes=7
        hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
        CMD="train.py --dp $((${#hosts[@]} * GPUS)) --head ${hosts[0]} --rank \\$SLURM_PROCID"
        sbatch --dependency=singleton $0
        srun apptainer exec x.sif bash -c "./inner.sh $CMD"
        """,
        env={"SLURM_NNODES": "1"},
    )
    assert values(command) == {"--dp": "32", "--head": None, "--rank": "0"}
    assert (command.nodes.value, command.nodes.line, command.processes.value) == (4, 2, 32)
    assert command.gpus_per_node.value == 8


def test_pbs_directives_give_the_node_file():
    command = job("""
        #PBS -l select=3:ngpus=4:mpiprocs=2
        python train.py --nodes $(sort -u $PBS_NODEFILE | wc -l) --all `wc -l < $PBS_NODEFILE`
    """)
    assert values(command) == {"--nodes": "3", "--all": "6"}
    assert (command.nodes.value, command.gpus_per_node.value) == (3, 4)


def test_options_of_sbatch_override_the_directives():
    write("job.sbatch", "#SBATCH --nodes=2\nsrun python train.py --n $SLURM_NNODES --m $1")
    command = job_in(read_command(["sbatch", "-N", "6", "job.sbatch", "7b"], env={}))
    assert values(command) == {"--n": "6", "--m": "7b"}


def test_a_count_of_the_gpus_is_unknown_until_the_machine_is_described():
    text = "command -v nvidia-smi && N=$(nvidia-smi -L | wc -l | tr -d ' ')\n"
    text += "torchrun --nproc_per_node $N train.py --gbs $((N * 2))"
    assert job(text).get("--gbs").unknown.cause == "the output of `nvidia-smi`"
    assert values(job(text, gpus_per_node=4)) == {"--gbs": "8"}


@pytest.mark.parametrize(
    ("substitution", "output"),
    [
        ('echo "scale=2; 7 / 8" | bc', ".87"),
        ('bc <<< "2^10 * 1.5 / 1"', "1536"),
        ('awk "BEGIN {print int(10 / 4)}"', "2"),
        ("echo 0,1,2 | awk -F, '{print NF}'", "3"),
        ("echo 0,1,2 | tr ',' '\\n' | wc -l", "3"),
        ('python3 -c "print(64 // 8)"', "8"),
        ("grep size: model.yaml | awk '{print $2}'", "7"),
    ],
)
def test_harmless_substitutions_are_worked_out(substitution, output):
    write("model.yaml", "name: a\nsize: 7\n")
    assert values(job(f'python train.py --x "$({substitution})"')) == {"--x": output}


def test_a_here_document_is_a_config_for_the_command_that_names_it():
    reading = read("""
        STAGE=2
        FILE=./ds.$(date +%s).json
        cat <<EOT > $FILE
        {"zero": {"stage": $STAGE},
         "seed": $RANDOM}
        EOT
        deepspeed train.py --deepspeed_config $FILE
    """)
    config = reading.config(job_in(reading).get("--deepspeed_config"))
    stage = config.get("zero.stage")
    assert (stage.value, stage.line, stage.variable) == (2, 1, "STAGE")
    assert config.get("seed").unknown.cause == "$RANDOM is known only at run time"
    assert [path.name for path in Path().iterdir()] == ["train.sh"]


def test_a_config_that_the_script_rewrites_is_read_as_rewritten():
    write("base.yaml", "tp: 1\npp: 1\n")
    reading = read("cp base.yaml run.yaml; sed -i 's/tp: .*/tp: 4/' run.yaml; train.py run.yaml")
    config = reading.config(job_in(reading).positional[0])
    assert (config.get("tp").value, config.get("pp").value) == (4, 1)


def test_a_file_that_is_found_nearby_is_reported_as_a_guess():
    write("scripts/models/a.sh", "TP=2")
    reading = read("source /root/code/scripts/models/a.sh\npython train.py --tp $TP")
    assert values(job_in(reading)) == {"--tp": "2"}
    assert "is taken to be" in reading.guesses[0].cause


def test_arguments_from_a_missing_file_are_reported():
    reading = read('source models/a.sh\npython train.py --swiglu "${MODEL_ARGS[@]}" --tp 2')
    assert "models/a.sh was not found" in reading.gaps[0].cause
    assert job_in(reading).opaque[0].variable == "MODEL_ARGS"


def test_a_launcher_whose_options_are_unknown_does_not_fall_back_on_the_directives():
    command = job("#SBATCH -N 2\nsource env.sh\ntorchrun ${DISTRIBUTED_ARGS[@]} train.py")
    assert command.nodes.unknown.variable == "DISTRIBUTED_ARGS"


def test_a_launcher_that_depends_on_an_unknown_condition_gives_a_command_for_each_case():
    reading = read("""
        if probe; then RUN="torchrun --nnodes 2"; else RUN="deepspeed --launcher pdsh"; fi
        srun $RUN train.py
    """)
    jobs = reading.commands[1:]
    assert [each.wrappers[-1].name for each in jobs] == ["torchrun", "deepspeed"]
    assert all(each.program == "train.py" and each.condition.line == 1 for each in jobs)


def test_line_ends_a_byte_order_mark_and_tabs_change_nothing():
    text = (
        "#SBATCH -N 2\nA=(\n --a 1\n)\ncat >c.yaml <<E\nk: 1\nE\npython train.py \\\n ${A[@]} c=2\n"
    )
    Path("train.sh").write_bytes(f"\ufeff{text}".replace("\n", "\r\n").replace(" ", "\t").encode())
    reading = read_script("train.sh", env={})
    command = job_in(reading)
    assert [(s.name, s.value, s.line) for s in command.settings] == [("--a", "1", 3), ("c", "2", 9)]
    assert command.nodes.value == 2


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("while true; do :; done", "limit of 10,000 times"),
        ("i=0; while ((i >= 0)); do ((i++)); done", "limit of"),
        ("f() { f; }; f", "limit of 32"),
        ("source train.sh", "limit of 32"),
        (f"A={'x' * 999}; while true; do A=$A$A; done", "limit of 1,048,576 characters"),
        ("echo {1..999}{1..999}", "limit of 10,000 words"),
        ("echo " + "$(" * 2000, "nested too deeply"),
        ("#" * (1 << 20) + "\n\n", "larger than the limit"),
    ],
    ids=range(8),
)
def test_a_script_past_a_limit_is_refused(text, limit):
    with pytest.raises(InputError, match=limit):
        read(text)


def test_secrets_are_never_shown():
    reading = read(
        f"""
        # export HF_TOKEN={TOKEN}
        export WANDB_API_KEY=0123456789abcdef0123
        python train.py --wandb-key $WANDB_API_KEY --hub_token {TOKEN} --name run-$DB_PASSWORD \\
            --url=https://me:hunter2hunter2@host/x --input-key prompt {TOKEN}
        """,
        env={"DB_PASSWORD": "swordfish"},
    )
    command = job_in(reading)
    shown = repr([command.settings, command.arguments, dict(command.env)])
    assert not any(
        secret in shown for secret in (TOKEN, "0123456789abcdef", "swordfish", "hunter2")
    )
    assert command.get("--input-key").words[0].text == "prompt"


PIECES = [*"\"'`(){}[]\n ;\\|&#<>=!", "$(", "${", "$((", "((", "[[", "]]", "<<E", "E", "f()", "f"]
PIECES += [
    "if",
    "then",
    "else",
    "fi",
    "for",
    "in",
    "do",
    "done",
    "while",
    "case",
    "esac",
    ";;",
    "A",
    "A=",
    "A=(",
    "$A",
    "${A[",
    ":-",
    "##",
    "//",
    "@",
    "1",
    "-",
]
PIECES += [
    "eval",
    "source",
    "bash",
    "-c",
    "read",
    "set",
    "shift",
    "local",
    "break",
    "return",
    "exit",
    "printf",
    "sed",
    "torchrun",
]


@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from(["", " ", " "]))
def test_any_text_is_read_or_refused_and_never_run(pieces, separator):
    try:
        commands = read_script("a.sh", env={}, text=separator.join(pieces) + "\ntouch ran").commands
    except InputError:
        commands = []
    assert all(command.settings is not None for command in commands)
    assert not list(Path().iterdir())

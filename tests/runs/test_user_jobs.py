"""Reading users' own jobs: each engine's defaults and arithmetic, and what cannot be known."""

import json
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from meshwright import (
    Cluster,
    InputError,
    Job,
    Launch,
    LaunchRole,
    Request,
    RunDir,
    find_device,
    read_job,
    resolve_model,
)
from meshwright.base.launch import save_launch
from meshwright.cli import main
from meshwright.engines.importers.model_names import guess_model
from meshwright.readers.editing import REMOVED, Change
from meshwright.spec.plan_file import save_plan

SHAPE = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 2048"
MEGATRON = f"""\
#!/bin/bash
#SBATCH --nodes=4
#SBATCH --gres=gpu:a100:8
TP=${{TP:-4}}
MODEL=({SHAPE} --swiglu --vocab-size 32000)
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 pretrain_gpt.py "${{MODEL[@]}}" \\
  --tensor-model-parallel-size $TP --pipeline-model-parallel-size 2 \\
  --micro-batch-size 2 --global-batch-size 256 --bf16 --use-distributed-optimizer "$@"
"""
VERL = (
    "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_batch_size=256 "
    "actor_rollout_ref.model.path=/models/Qwen2.5-1.5B-Instruct actor_rollout_ref.rollout.n=4 "
    "actor_rollout_ref.actor.ppo_mini_batch_size=64 actor_rollout_ref.actor.use_kl_loss=True "
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4"
)
TRAINER = "train.py --model_name_or_path Qwen/Qwen3-4B --per_device_train_batch_size 2"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TP", "NODES", "MICRO", "SLURM_NNODES", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(dedent(text))
    return name


def script(text, **flags):
    return read_job(write("job.sh", text), **flags)


def assert_read(job, **expected):
    assert {key: job.read[key] for key in expected} == expected


def estimate(*arguments):
    return CliRunner().invoke(main, ["estimate", *arguments])


def test_a_megatron_script_gives_the_job_and_the_line_of_each_fact():
    job = script(MEGATRON)
    assert_read(job, engine="megatron", gpus=32, dp=4, tp=4, pp=2, zero=1, global_batch=256)
    assert_read(job, ffn=10880, dtype="bf16", device="a100-80gb")
    (tp,) = job.sources["tp"]
    assert (tp.setting.line, tp.setting.variable) == (4, "TP")
    assert {"cp", "recompute"} <= set(job.defaults)


def test_what_a_users_megatron_job_does_not_switch_on_is_off():
    job = script(MEGATRON)
    assert not (job.job.tp_overlap or job.job.dp_overlap or job.job.expandable_segments)
    assert job.switches["sequence_parallel"] == 0
    tuned = script(MEGATRON, arguments=["--sequence-parallel", "--overlap-grad-reduce"])
    assert tuned.estimate()[0].reserved_bytes < job.estimate()[0].reserved_bytes


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--checkpoint-activations", {"recompute": "full"}),
        ("--recompute-activations", {"recompute": "selective"}),
        ("--num-layers-per-virtual-pipeline-stage 4", {"vpp": 4}),
        ("--fp8-format hybrid", {"dtype": "fp8"}),
        ("--deepspeed --zero-stage 2", {"zero": 2}),
        ("--group-query-attention --num-query-groups 8", {"kv_heads": 8}),
        ("--num-query-groups 8", {"kv_heads": 32}),
        ("--num-experts 8 --expert-model-parallel-size 8", {"experts": 8, "ep": 8}),
        ("--global-batch-size 1_024", {"global_batch": 1024}),
    ],
)
def test_megatrons_older_flags_and_its_forks(flags, expected):
    assert_read(script(MEGATRON, arguments=flags.split(), device="h100"), **expected)


@pytest.mark.parametrize(("pattern", "dense"), [("([0]*3+[1]*29)", 3), ("2", 16), ("[1]*32", 0)])
def test_the_pattern_of_expert_layers(pattern, dense):
    job = script(MEGATRON, arguments=["--num-experts", "8", "--moe-layer-freq", pattern])
    assert job.job.model.dense_layers == dense


def test_a_pattern_of_expert_layers_is_never_run_or_expanded_without_limit():
    for pattern in ("[0]*10**12", "[1]*999999999999", "__import__('os').getcwd()", "1.5"):
        with pytest.raises(InputError, match="no pattern of 0 and 1"):
            script(MEGATRON, arguments=["--num-experts", "8", "--moe-layer-freq", pattern])


def test_a_job_that_our_exports_refuse_is_still_estimated():
    job = script(MEGATRON, arguments=["--use-torch-fsdp2", "--optimizer", "ademamix"])
    assert job.estimate()[0].layout.zero == 3
    assert "priced as Adam" in job.assumed["optimizer"]


def test_flags_go_on_top_and_keep_the_batch():
    assert_read(script(MEGATRON, tp=2), tp=2, dp=8, global_batch=256)
    assert_read(script(MEGATRON, gpus=64, seq_len=4096), dp=8, seq_len=4096)
    assert_read(script(MEGATRON, overrides=["TP=8"]), tp=8, dp=2)
    assert_read(script(MEGATRON, overrides=["micro-batch-size=4"]), micro_batch=4)
    assert_read(script(MEGATRON, model="llama-3-8b"), kv_heads=8, ffn=14336)
    with pytest.raises(InputError, match="unknown variable or setting 'micro-bacth-size'"):
        script(MEGATRON, overrides=["micro-bacth-size=4"])


@pytest.mark.parametrize("name", ["TP", "tp"])
@pytest.mark.parametrize("assignment", ["TP=4", "export TP=4", "TP=$((2 * 2))"])
def test_a_variable_that_the_script_sets_itself_is_refused(name, assignment):
    text = MEGATRON.replace("TP=${TP:-4}", assignment).replace("TP", name)
    with pytest.raises(InputError, match=rf"job\.sh:4: the script sets {name} itself.*\n.*:-"):
        script(text, overrides=[f"{name}=2"])


@pytest.mark.parametrize(
    ("line", "tp"),
    [("TP=$((TP * 2))", 4), ('[ -n "$TP" ] || TP=8', 2), ("(TP=8); TP=8 ls", 2), ("TP=2", 2)],
)
def test_a_variable_that_reaches_the_job_is_taken(line, tp):
    assert_read(script(MEGATRON.replace("TP=${TP:-4}", line), overrides=["TP=2"]), tp=tp)


def test_a_variable_that_nothing_reads_is_refused():
    with pytest.raises(InputError, match=r"reads the variable TPP\n.*mean 'TP'"):
        script(MEGATRON, overrides=["TPP=2"])
    with pytest.raises(InputError, match=r"CUDA_VISIBLE_DEVICES\n.*--gpus"):
        script(MEGATRON, overrides=["CUDA_VISIBLE_DEVICES=0,1"])
    allocator = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert script(MEGATRON, overrides=[allocator]).job.expandable_segments


@pytest.mark.parametrize("text", ["base_model: Qwen/Qwen3-4B\nsequence_len: 9", "model: qwen3-8b"])
def test_only_a_script_takes_arguments(text):
    with pytest.raises(InputError, match="after -- are a script's arguments"):
        read_job(write("job.yaml", text), arguments=["--micro-batch-size", "8"])


def test_a_few_gpus_without_nodes_are_on_one_node():
    assert_read(script(f"#SBATCH --gpus=4\naccelerate launch {TRAINER}"), gpus=4)


def test_a_job_is_read_again_with_changed_settings():
    job = script(MEGATRON)
    (tp,), (zero,) = job.sources["tp"], job.sources["zero"]
    changed = job.with_settings([Change(tp.holder, tp.setting.name, 2)])
    changed = changed.with_settings([Change(zero.holder, zero.setting.name, REMOVED)])
    assert_read(changed, tp=2, dp=8, zero=0)
    assert job.read["tp"] == 4


def test_an_unknown_value_matters_only_if_the_estimate_needs_it():
    assert (
        script(MEGATRON.replace('"$@"', "--seed $(date +%s) --save $(mktemp -d)")).read["tp"] == 4
    )
    unknown = MEGATRON.replace("${TP:-4}", "$(cat /etc/tp)")
    with pytest.raises(InputError, match=r"job.sh:4: .*--tensor-model-parallel-size.*\n.*--tp"):
        script(unknown)
    assert_read(script(unknown, tp=2), tp=2, dp=8)


def test_a_flag_that_supplies_a_value_enters_the_engines_arithmetic():
    text = f"torchrun --nproc_per_node 4 {TRAINER}$MICRO --gradient_accumulation_steps 3"
    with pytest.raises(InputError, match="Set MICRO, or give --micro-batch"):
        script(text)
    assert_read(script(text, micro_batch=5), global_batch=60)


def test_a_count_of_gpus_that_only_the_machine_knows():
    text = f"N=$(nvidia-smi -L | wc -l)\ntorchrun --nproc_per_node $N {TRAINER}"
    with pytest.raises(InputError, match=r"job.sh:1: .*nvidia-smi.*\n.*--gpus"):
        script(text)
    assert_read(script(text, gpus=16), dp=16, global_batch=32)


@pytest.mark.parametrize(
    ("start", "gpus"),
    [
        ("#SBATCH -N 2\n#SBATCH --ntasks-per-node=4\nsrun python", 8),
        ("#SBATCH -N 3\n#SBATCH --gres=gpu:2\nsrun deepspeed", 6),
        ("mpirun -np 12 python", 12),
        ("deepspeed --hostfile hosts", 10),
        ("CUDA_VISIBLE_DEVICES=2,3 deepspeed", 2),
        ("accelerate launch --num_processes 3", 3),
    ],
)
def test_launchers_count_the_gpus(start, gpus):
    write("hosts", "a slots=5\n# b slots=5\nc slots=5\n")
    job = script(f"{start} {TRAINER}")
    assert job.read["gpus"] == gpus and "gpus" not in job.assumed


def test_without_a_count_a_job_gets_a_node_or_the_gpus_that_it_needs():
    command = f"python pretrain_gpt.py {SHAPE} --micro-batch-size 4"
    assert script(command).read["gpus"] == 8
    assert script(f"{command} --global-batch-size 4").read["gpus"] == 1
    job = script(f"{command} --tensor-model-parallel-size 4 --pipeline-model-parallel-size 4")
    assert job.read["gpus"] == 16 and "the fewest it needs" in job.assumed["gpus"]


def test_a_flag_under_an_unknown_condition_is_not_guessed():
    text = MEGATRON.replace("MODEL=(", "[ $(id -u) = 0 ] && MORE=--recompute-activations\nMODEL=(")
    with pytest.raises(InputError, match=r"--recompute-activations.*\n.*--recompute"):
        script(text.replace('"$@"', "$MORE"))


def test_a_job_that_cannot_start_gets_the_arithmetic_and_what_was_read():
    write("job.sh", MEGATRON.replace("--nodes=4", "--nodes=1").replace(":-4", ":-8"))
    result = estimate("job.sh", "--json")
    assert result.exit_code == 2
    assert "tp 8 x pp 2 x cp 1 = 16 does not divide GPUs 8" in result.stderr
    document = json.loads(result.stdout)
    assert (document["read"]["tp"], document["starts"]) == (8, False)
    assert estimate("job.sh", "--gpus", "16").exit_code == 0
    fault = script(MEGATRON, arguments=["--global-batch-size", "100"]).fault
    assert "micro-batch 2 x dp 4 = 8 does not divide a step's batch 100" in str(fault)


def test_a_script_with_several_jobs_lists_them():
    loop = MEGATRON.replace("srun", "for TP in 2 4; do srun") + "done\n"
    with pytest.raises(InputError, match=r"(?s)2 jobs.*1\. .*tp 2.*2\. .*tp 4.*--job N"):
        script(loop)
    assert script(loop, choice=1).read["tp"] == 2
    assert script(loop.replace("for TP", "for SEED")).read["tp"] == 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "echo hello\n", "starts no training job"),
        ("a.sh", "python tool.py --rate 3\n", "tool.py has the settings of no known engine"),
        ("a.sh", f"python convert.py {SHAPE} --micro-batch-size 1\n", "starts no training job"),
        ("a.sh", "swift sft --per_device_train_batch_size 1\n", "ms-swift"),
        ("a.sh", f"python submit.py -- torchrun {TRAINER}\n", "starts another command"),
        ("a.sh", "axolotl train missing.yaml\n", "missing.yaml is not there"),
        ("a.sh", f"python train_rl.py {SHAPE} --micro-batch-size 1 --perform-rl-step", "RL loop"),
        ("a.json", '{"zero_optimization": {"stage": 3}}', "DeepSpeed's config"),
        ("a.yaml", "colour: red\n", "no recipe, and no engine's config"),
        ("a.log", "step 1\n", "prints no engine's settings"),
    ],
)
def test_a_file_without_a_job_says_so(name, text, message):
    with pytest.raises(InputError, match=message):
        read_job(write(name, text))


def test_a_file_without_a_suffix_is_told_by_its_text():
    assert read_job(write("job", MEGATRON.partition("\n")[2]), overrides=["TP=2"]).read["tp"] == 2
    assert read_job(write("recipe", "model: llama-3.2-1b\nflow: sft\n")).sheet is None
    with pytest.raises(InputError, match="unknown key 'flwo'"):
        read_job(write("r.yaml", "model: llama-3.2-1b\nflwo: sft\n"))


def test_windows_line_ends_and_a_byte_order_mark_change_nothing():
    Path("w.sh").write_bytes(b"\xef\xbb\xbf" + MEGATRON.replace("\n", "\r\n").encode())
    assert read_job("w.sh").read == script(MEGATRON).read


def test_settings_that_may_matter_are_listed_and_others_are_not():
    job = script(MEGATRON, arguments=["--swap-attention-offload", "--wandb-project", "x"])
    (unread,) = job.unread
    assert "--swap-attention-offload" in unread


def test_the_command_line_takes_a_script_a_command_and_arguments():
    write("job.sh", MEGATRON)
    document = json.loads(estimate("job.sh", "--json", "--", "--recompute-activations").stdout)
    assert document["read"]["recompute"] == "selective"
    assert document["sources"]["tp"][0]["line"] == 4
    assert document["verdict"] == "fits" and document["parameters"] > 6e9
    assert "cp" in document["assumed"]
    text = estimate("--gpus", "4", "--", "python", *TRAINER.split()).stdout
    assert "--per_device_train_batch_size 2" in text and "No setting gives seq_len" in text


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/ckpt/Qwen2.5-Coder-14B-Instruct", "qwen2.5-14b-instruct"),
        ("runs/qwen3_1_7b-sft/checkpoint-200", "qwen3-1.7b"),
        ("Meta-Llama-3.1-8B", "llama-3.1-8b"),
        ("llama3_8b_torch_dist", "llama-3-8b"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "qwen2.5-7b"),
        ("/models/DeepSeek-R1", "deepseek-v3"),
        ("DeepSeek-V2-Lite", "deepseek-v2-lite"),
        ("Qwen3-30B-A3B-Base", "qwen3-30b-a3b"),
        ("Qwen2.5-VL-32B", ""),
        ("qwen3-8b/Qwen3-Omni-30B-A3B", ""),
        ("gpt2-xl", ""),
        ("DeepSeek-V3-5layer", ""),
        ("my-model", ""),
    ],
)
def test_a_model_is_guessed_from_a_path_only_if_the_name_fits(path, name):
    assert guess_model(path) == name


def test_a_local_folder_beats_its_name():
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64}
    config |= {"num_attention_heads": 4, "intermediate_size": 128, "vocab_size": 100}
    write("Qwen3-4B/config.json", json.dumps(config))
    job = script(f"python {TRAINER.replace('Qwen/', './')}")
    assert job.read["layers"] == 2 and "model" not in job.assumed
    assert "a guess" in script(f"python {TRAINER.replace('Qwen/', '/far/')}").assumed["model"]


TITAN = """\
[model]
name = "llama3"
flavor = "8B"
[training]
seq_len = 4096
"""


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", {"dp": 16, "global_batch": 128, "zero": 3, "recompute": "selective"}),
        ("batch_size = 2\ntensor_parallel_degree = 4", {"tp": 4, "global_batch": 8}),
        ("[parallelism]\ndata_parallel_replicate_degree = 2", {"dp": 16, "fsdp_group": 8}),
        ("[parallelism]\npipeline_parallel_degree = 4", {"dp": 4, "micro_batch": 1, "vpp": 1}),
        ("[float8]\nenable_float8_linear = true", {"dtype": "fp8"}),
        ("[quantize.linear.float8]\nenable_fsdp_float8_all_gather = true", {"dtype": "bf16"}),
    ],
)
def test_torchtitans_files_of_every_release(more, expected):
    assert_read(read_job(write("t.toml", TITAN + more), gpus=16), layers=32, **expected)


def test_a_torchtitan_config_function_is_read_from_its_source():
    source = """\
        def base():
            return Trainer.Config(
                model_spec=model_registry("70B"),
                training=TrainingConfig(local_batch_size=2, seq_len=2 * 4096),
                activation_checkpoint=FullAC.Config(),
            )

        def mine():
            config = base()
            config.parallelism.tensor_parallel_degree = 8
            return config
    """
    write("torchtitan/models/llama3/config_registry.py", source)
    command = "torchrun --nnodes 4 --nproc_per_node 8 -m torchtitan.train --module llama3"
    job = script(f"{command} --config mine")
    assert_read(job, layers=80, tp=8, global_batch=8, seq_len=8192, recompute="full")
    job = script(f"{command} --config mine --training.steps 5 activation-checkpoint:none")
    assert job.read["recompute"] == "none"


def test_maxtext_inherits_and_shards_within_a_node():
    write("parent.yml", "base_config: base.yml\nmodel_name: llama2-7b\nper_device_batch_size: 2.0")
    write("job.yml", "base_config: parent.yml\nhardware: gpu\nremat_policy: minimal")
    job = read_job("job.yml", gpus=32)
    assert_read(job, layers=32, dp=32, zero=3, fsdp_group=8, global_batch=64, seq_len=2048)
    job = read_job("job.yml", gpus=32, overrides=["ici_tensor_parallelism=2"])
    assert_read(job, tp=2, dp=16, micro_batch=4, global_batch=64, recompute="selective")
    write("parent.yml", "base_config: job.yml")
    with pytest.raises(InputError, match="or on itself"):
        read_job("job.yml")


def test_trl_takes_its_gpus_and_sharding_from_accelerate():
    accelerate = "distributed_type: DEEPSPEED\nnum_processes: 4\nmixed_precision: bf16\n"
    write("z.yaml", accelerate + "deepspeed_config:\n  zero_stage: 2\n")
    config = "model_name_or_path: Qwen/Qwen3-4B\nper_device_train_batch_size: 2\nbeta: 0.1\n"
    write("c.yaml", config + "gradient_accumulation_steps: 4\nmax_length: 512\ndataset_name: d")
    job = script("accelerate launch --config_file z.yaml dpo.py --config c.yaml")
    assert_read(job, flow="dpo", dp=4, zero=2, micro_batch=2, global_batch=32, has_reference=True)
    assert job.layouts["actor_train"].micro_batch == 4
    more = "--num_generations 8 --use_vllm --vllm_mode server"
    job = script(f"accelerate launch --config_file z.yaml grpo.py --config c.yaml {more}")
    assert_read(job, flow="grpo", global_batch=4, colocated=False, dp=4)
    assert job.estimate()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"zero": 0, "dtype": "fp32", "recompute": "none"}),
        ("--fsdp 'shard_grad_op auto_wrap' --bf16", {"zero": 2, "dtype": "bf16"}),
        ("--fsdp hybrid_shard --model_max_length 512", {"fsdp_group": 8, "seq_len": 512}),
        ("--deepspeed ds.json", {"zero": 1, "dtype": "fp16"}),
        ("--deepspeed far/zero3.json", {"zero": 3}),
        ("--lora_enable True --lora_r 64", {"lora_rank": 64}),
        ("--lora_enable False --lora_r 64", {"lora_rank": 0}),
    ],
)
def test_a_script_on_the_trainer(flags, expected):
    write("ds.json", '{"zero_optimization": {"stage": 1}, "fp16": {"enabled": true}}')
    job = script(f"torchrun --nnodes 2 --nproc_per_node 8 {TRAINER} {flags}")
    assert_read(job, engine="trainer", global_batch=32, **expected)


def test_a_missing_deepspeed_file_whose_name_says_nothing():
    with pytest.raises(InputError, match=r"--deepspeed far/ds.json.*\n.*--zero"):
        script(f"python {TRAINER} --deepspeed far/ds.json")
    assert script(f"python {TRAINER} --deepspeed far/ds.json", zero=2).read["zero"] == 2


def test_axolotl_and_llamafactory_have_their_own_defaults():
    axolotl = "base_model: Qwen/Qwen3-4B\nsequence_len: 1024\nadapter: qlora\nlora_r: 16\n"
    job = read_job(write("a.yaml", axolotl + "load_in_4bit: true\nbf16: auto"), device="t4", gpus=1)
    assert_read(job, engine="axolotl", dtype="fp16", lora_rank=16, recompute="none", global_batch=1)
    assert job.job.qlora
    factory = "model_name_or_path: Qwen/Qwen3-4B\nstage: sft\ntemplate: qwen\nbf16: true"
    write("f.yaml", factory)
    job = script("NPROC_PER_NODE=2 llamafactory-cli train f.yaml cutoff_len=512")
    assert_read(job, lora_rank=8, recompute="full", seq_len=512, gpus=2, global_batch=16)


def test_a_verl_job_is_estimated_as_a_whole_step():
    job = script(VERL)
    assert_read(job, flow="grpo", gpus=8, minibatches=4, has_reference=True, colocated=True)
    assert job.estimate()[0].step.phases["generate_s"] > 0
    assert_read(
        script(VERL, gpus=16, tp=1, response_len=2048), dp=16, rollout_gpus=16, seq_len=2560
    )
    with pytest.raises(InputError, match="Set NODES, or give --gpus"):
        script(f"{VERL} trainer.nnodes=$NODES")
    assert_read(script(f"{VERL} trainer.nnodes=$NODES", gpus=32), dp=32)


def test_an_rl_job_whose_data_decides_is_tight():
    packed = "actor_rollout_ref.model.use_remove_padding=True"
    write(
        "job.sh",
        VERL.replace("per_gpu=4", "per_gpu=16") + f" data.max_response_length=8192 {packed}",
    )
    document = json.loads(estimate("job.sh", "--json").stdout)
    assert document["verdict"] == "tight" and "lengths" in document["assumed"]
    assert "its data decides" in estimate("job.sh").stdout
    assert read_job("job.sh", **document["fits_at"]).estimate()[0].flow_verdict != "does_not_fit"
    assert read_job("job.sh", mean_response_len=6000).estimate()[0].flow_verdict == "does_not_fit"


def test_flags_move_the_rollout_of_an_rl_job():
    job = script(VERL, regime="one-step-off", rollout_gpus=4, gpu_memory_utilization=0.7)
    assert_read(job, flow="async-grpo", colocated=False, dp=4, rollout_gpus=4)
    assert job.layouts["actor_generate"].memory_percent == 70
    assert job.estimate()[0].step.flow.regime == "one-step-off"
    assert_read(script(VERL, seq_len=4096, response_len=96), prompt_len=4000)
    assert_read(script(VERL, seq_len=4096), prompt_len=512, response_len=3584)


def test_flags_that_do_not_suit_the_job_are_refused():
    with pytest.raises(InputError, match="megatron has no ppo flow"):
        script(MEGATRON, flow="ppo")
    with pytest.raises(InputError, match="a job for megatron, not for verl"):
        script(MEGATRON, engine="verl")


def test_an_early_fork_of_verl_has_its_own_defaults():
    defaults = """\
        data: {max_prompt_length: 128}
        actor_rollout_ref:
          model: {enable_gradient_checkpointing: false}
          rollout: {prompt_length: "${data.max_prompt_length}", n: 2}
    """
    write("verl/trainer/config/ppo_trainer.yaml", defaults)
    job = script(VERL)
    assert_read(job, recompute="none", prompt_len=128, samples_per_prompt=4)
    assert "recompute" in job.defaults


def test_verls_supervised_trainer():
    settings = "model.partial_pretrain=Qwen/Qwen3-4B data.micro_batch_size_per_gpu=2"
    job = script(f"torchrun --nproc_per_node 4 -m verl.trainer.fsdp_sft_trainer {settings}")
    assert_read(job, flow="sft", dp=4, zero=3, global_batch=256, seq_len=1024, recompute="full")


def test_slime_takes_its_shape_from_flags_and_its_folders_need_not_be_known():
    flags = f"{SHAPE} --vocab-size 32000 --hf-checkpoint $(pwd -P)/model --rollout-batch-size 8"
    gpus = "--actor-num-nodes 1 --actor-num-gpus-per-node 4 --rollout-num-gpus 4"
    job = script(f"python train_async.py {flags} {gpus} --rollout-max-response-len 512")
    assert_read(job, layers=32, gpus=8, dp=4, colocated=False, flow="async-grpo")


def test_nemo_rl_inherits_and_resolves_references():
    base = """\
        cluster: {num_nodes: 1, gpus_per_node: 8}
        grpo: {num_prompts_per_step: 16, num_generations_per_prompt: 4}
        policy:
          model_name: Qwen/Qwen3-4B
          train_global_batch_size: ${mul:${grpo.num_prompts_per_step}, 2}
          max_total_sequence_length: 2048
          train_micro_batch_size: ${private:size}
    """
    write("base.yaml", base)
    write("recipes/job.yaml", "defaults: ../base.yaml\ngrpo: {num_prompts_per_step: 32}")
    with pytest.raises(InputError, match=r"base.yaml:7: .*\$\{private:size\}"):
        read_job("recipes/job.yaml")
    job = read_job("recipes/job.yaml", overrides=["policy.train_micro_batch_size=1"])
    assert_read(job, engine="nemo-rl", global_batch=32, minibatches=2, seq_len=2048)


def test_megatrons_argument_dump():
    dump = {
        "add_bias_linear": False,
        "bf16": True,
        "context_parallel_size": 1,
        "exp_avg_dtype": "torch.float32",
        "ffn_hidden_size": 14336,
        "fp16": False,
        "fp8": None,
        "fp8_recipe": "delayed",
        "global_batch_size": 64,
        "group_query_attention": True,
        "hidden_size": 4096,
        "micro_batch_size": 1,
        "num_attention_heads": 32,
        "num_experts": None,
        "num_layers": 32,
        "num_query_groups": 8,
        "pipeline_model_parallel_size": 2,
        "recompute_granularity": None,
        "seq_length": 8192,
        "swiglu": True,
        "tensor_model_parallel_size": 2,
        "use_distributed_optimizer": True,
        "virtual_pipeline_model_parallel_size": 4,
        "vocab_size": 128256,
        "world_size": 16,
    }
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in dump.items()]
    lines = ["------------------------ arguments ------------------------", *lines]
    write("run.log", "\n".join([*lines, "-------------------- end of arguments ------------"]))
    job = read_job("run.log")
    assert_read(job, model="llama-3-8b", gpus=16, dp=4, tp=2, pp=2, vpp=4, zero=1, dtype="bf16")
    assert job.sources["tp"][0].setting.line == 22
    assert job.estimate()[0].verdict == "fits"


def test_a_recipe_whose_role_runs_a_script():
    write("job.sh", MEGATRON.replace("$SLURM_NNODES", "$NNODES"))
    recipe = """\
        cluster: {backend: slurm, device: h200, nodes: 2, gpus_per_node: 8}
        env: {TP: "2"}
        roles:
          train: {run: [bash, job.sh], per: node}
    """
    assert_read(read_job(write("r.yaml", recipe)), device="h200", gpus=16, tp=2, dp=4)


def test_a_run_gives_the_job_of_its_plan(tmp_path):
    job = Job(resolve_model("llama-3.2-1b"), Cluster(find_device("h100"), 2, 8), lora_rank=8)
    plan = Request(replace(job, flow="sft"), "trl").plan()
    run = RunDir(tmp_path / "run")
    run.create()
    save_plan(plan, run.plan)
    save_launch(Launch("run", str(tmp_path), (LaunchRole("train", ("true",)),)), run.launch)
    found = read_job(run.path)
    assert found.layouts == {"train": plan.calls["train"].layout}
    assert found.estimate()[0].time_s == pytest.approx(plan.iteration_s, rel=1e-4)
    assert_read(found, engine="trl", lora_rank=8)


def test_a_run_without_a_plan_gives_the_job_of_its_command(tmp_path):
    run = RunDir(tmp_path / "run")
    run.create()
    role = LaunchRole("train", ("python", *TRAINER.split()), gpus=4)
    save_launch(Launch("run", str(tmp_path), (role,), gpus_per_node=4), run.launch)
    assert_read(read_job(run.path), engine="trainer", gpus=4, global_batch=8)


def test_a_planned_recipe_is_read_with_the_planners_layout():
    recipe = """\
        model: llama-3.2-1b
        cluster: {backend: slurm, device: h100, nodes: 1, gpus_per_node: 2}
        batch: {global_batch: 8, seq_len: 512}
        roles:
          train: {engine: megatron, layout: {tp: 2}}
    """
    assert_read(read_job(write("r.yaml", recipe)), engine="megatron", tp=2, global_batch=8)
    assert json.loads(estimate("--json", "--", "r.yaml").stdout)["read"]["seq_len"] == 512

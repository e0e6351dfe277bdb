"""Jobs for forks and early releases, whose settings the engines of today spell otherwise."""

from pathlib import Path
from textwrap import dedent

import pytest

from meshwright import InputError, read_job
from meshwright.engines.importers.model_names import guess_model

MEGATRON = (
    "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --hidden-size 2048 "
    "--num-attention-heads 16 --seq-length 2048 --micro-batch-size 1"
)
MAXTEXT = "python -m MaxText.train base.yml model_name=llama3-8b hardware=gpu"
GRPO = "model_name_or_path: Qwen/Qwen3-4B\nper_device_train_batch_size: 4\nnum_generations: 4\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job_of(name, text, **flags):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(dedent(text))
    return read_job(name, env={}, **flags)


def assert_reads(job, **facts):
    assert {key: job.read[key] for key in facts} == facts


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        ("--attention-head-type multiquery", {"kv_heads": 1}),
        ("--attention-head-type multihead", {"kv_heads": 16}),
        ("--multi-query-attention --multi-query-group-num 2", {"kv_heads": 2}),
        ("--num_attention_heads_kv 4", {"kv_heads": 4}),
        ("--intermediate-size 5504", {"ffn": 5504}),
        ("--overlapped-distributed-optimizer", {"zero": 1}),
    ],
)
def test_flags_of_megatrons_forks(flags, facts):
    assert_reads(job_of("job.sh", f"{MEGATRON} {flags}"), **facts)


def test_a_placeholder_does_not_swallow_the_next_flag():
    assert_reads(job_of("job.sh", f"{MEGATRON} --save <YOUR FOLDER> --fp16"), dtype="fp16")
    assert_reads(job_of("job.sh", f"{MEGATRON} <input 2> errors --bf16"), dtype="bf16")
    with pytest.raises(InputError, match="<TP> is a placeholder"):
        job_of("job.sh", f"{MEGATRON} --tensor-model-parallel-size <TP> --bf16")


def test_mpirun_is_sized_by_slurms_tasks_and_starts_a_script_from_another_checkout():
    job_of("runs/small/train.sh", MEGATRON.replace("torchrun --nproc_per_node 8", "python"))
    script = """\
        #SBATCH --nodes=3 --ntasks-per-node=4
        EACH=$(echo $SLURM_TASKS_PER_NODE | cut -d '(' -f 1)
        mpirun -np $((EACH * SLURM_NNODES)) bash checkout/runs/small/train.sh
    """
    job = job_of("runs/small/submit.sh", script)
    assert job.read["gpus"] == 12
    assert "train.sh" in job.assumed["files"]


def test_a_version_with_a_hyphen_still_names_its_model():
    assert guess_model("me/llama-3-1-8b-math") == "llama-3.1-8b"
    assert guess_model("me/llama-3-8b-math") == "llama-3-8b"


@pytest.mark.parametrize(
    ("more", "colocated", "has_reference"),
    [
        ("", True, False),
        ("max_prompt_length: 256", False, False),
        ("max_prompt_length: 256\nvllm_mode: colocate", True, False),
        ("vllm_device: auto", False, True),
    ],
)
def test_trls_vllm_has_the_default_of_its_release(more, colocated, has_reference):
    job = job_of("grpo.yaml", f"{GRPO}use_vllm: true\n{more}", gpus=2)
    assert_reads(job, colocated=colocated, has_reference=has_reference)
    assert_reads(job, gpus=2, dp=2 if colocated else 1)


def test_trls_server_is_counted_by_the_gpus_flag_and_not_by_the_launcher():
    script = """\
        trl vllm-serve --model Qwen/Qwen3-4B --tensor-parallel-size 2 &
        accelerate launch --num_processes 6 grpo.py --config grpo.yaml
    """
    Path("grpo.yaml").write_text(f"{GRPO}use_vllm: true\nvllm_mode: server")
    assert_reads(job_of("job.sh", script), gpus=8, dp=6, rollout_gpus=2)
    assert_reads(job_of("job.sh", script, gpus=8), gpus=8, dp=6, rollout_gpus=2)
    assert_reads(job_of("job.sh", script, gpus=4), gpus=4, dp=2, rollout_gpus=2)
    with pytest.raises(InputError, match="leaving no trainer"):
        job_of("job.sh", script, gpus=2)


@pytest.mark.parametrize(
    ("name", "is_4_bit"), [("GPTQ", True), ("bnb-4bit", True), ("GPTQ-Int8", False), ("a", False)]
)
def test_lora_on_a_checkpoint_that_is_named_as_quantised(name, is_4_bit):
    text = f"base_model: /m/Qwen3-4B-{name}\nadapter: lora\nlora_r: 8\nsequence_len: 512\n"
    job = job_of("job.yaml", f"{text}lora_modules_to_save: [lm_head]", gpus=1)
    assert bool(job.job.qlora) == is_4_bit
    assert "priced as frozen" in job.assumed["lora_modules_to_save"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.sh", "python -m trl.scripts.online_dpo --model_name_or_path qwen3-4b"),
        ("job.sh", f"{MAXTEXT} use_dpo=true"),
        ("job.yaml", "base_model: qwen3-4b\nsequence_len: 512\nkd_trainer: true"),
    ],
)
def test_other_methods_are_not_taken_for_those_that_they_build_on(name, text):
    with pytest.raises(InputError, match="cannot be estimated"):
        job_of(name, text)


def test_maxtext_takes_settings_from_its_environment():
    script = f"export M_PER_DEVICE_BATCH_SIZE=2 M_RUN_NAME=$(date)\nM_REMAT_POLICY=none {MAXTEXT}"
    job = job_of("job.sh", script, gpus=8)
    assert_reads(job, global_batch=16, recompute="none")
    assert not job.unread
    assert_reads(job_of("job.sh", script, overrides=["remat_policy=full"]), recompute="full")


def test_llama_factorys_ray_workers_and_own_reference():
    text = """\
        model_name_or_path: qwen3-4b
        stage: dpo
        finetuning_type: full
        ref_model: qwen3-8b
        ray_num_workers: 4
        use_adam_mini: true
    """
    job = job_of("job.yaml", text)
    assert_reads(job, gpus=4, dp=4)
    assert {call.model.name for call in job.flow.calls} == {"qwen3-4b", "qwen3-8b"}
    assert "not priced" in job.assumed["use_adam_mini"]


def test_simpo_has_no_reference():
    text = GRPO.replace("num_generations: 4", "max_prompt_length: 64\nbeta: 2\nsimpo_gamma: 1")
    assert_reads(job_of("pairs.yaml", text), flow="dpo", has_reference=False)


def test_a_trl_script_has_its_own_names_for_qlora():
    command = (
        "python tune.py --model_name_or_path Qwen/Qwen3-4B --per_device_train_batch_size 1 "
        "--packing True --use_lora True --lora_rank 4 --use_4bit_quantization True"
    )
    job = job_of("job.sh", command).job
    assert (job.lora_rank, job.qlora) == (4, True)


def test_a_remat_policy_that_keeps_no_mlp_needs_less_memory():
    def activations(policy):
        text = f"base_config: base.yml\nmodel_name: llama3-8b\nremat_policy: {policy}"
        return job_of("job.yml", text).estimate()[0].memory_parts["activations"]

    assert activations("full") < activations("save_dot_except_mlp") < activations("minimal") / 2


def test_primes_samples_are_counted_with_its_data():
    command = (
        "python -m verl.trainer.main_ppo algorithm.adv_estimator=rloo data.n_samples=4 "
        "actor_rollout_ref.model.path=Qwen/Qwen3-4B"
    )
    assert_reads(job_of("job.sh", command), samples_per_prompt=4)


def test_easy_r1():
    Path("base.yaml").write_text(
        "data: {rollout_batch_size: 64, max_prompt_length: 256, max_response_length: 512}\n"
        "worker:\n  actor: {global_batch_size: 16, micro_batch_size_per_device_for_update: 2}\n"
        "  rollout: {n: 6, tensor_parallel_size: 1}\n"
    )
    command = "python -m verl.trainer.main config=base.yaml worker.actor.model.model_path=qwen3-4b"
    job = job_of("job.sh", command)
    assert_reads(job, flow="grpo", global_batch=64, samples_per_prompt=6, minibatches=4)
    assert_reads(job, token_budget=1536, rollout_tp=1, has_reference=True, recompute="full")


FIRST_AREAL = """\
    allocation_mode: sglang.d4m2p1+d2m2p2
    n_nodes: 2
    actor: {path: Qwen/Qwen3-4B}
    dataset: {train_bs_n_seqs: 32, max_prompt_len: 512}
    group_size: 8
    ppo: {gen: {max_new_tokens: 1024}, kl_ctl: 0.0, disable_value: true}
"""


def test_areal_before_its_rewrite():
    job = job_of("job.yaml", FIRST_AREAL)
    assert_reads(job, gpus=16, dp=2, tp=2, pp=2, zero=1, rollout_tp=2, dtype="fp16")
    assert_reads(job, global_batch=32, samples_per_prompt=8, prompt_len=512, response_len=1024)
    assert_reads(job, has_reference=False, has_critic=False, recompute="full")
    assert_reads(job_of("job.yaml", FIRST_AREAL.replace("true", "false")), has_critic=True)
    with pytest.raises(InputError, match="only an allocation_mode like"):
        job_of("job.yaml", FIRST_AREAL.replace("sglang.d4m2p1+d2m2p2", "heuristic"))


def test_areals_sft_trainer_under_its_earlier_name():
    text = """\
        allocation_mode: d4p1t1
        model: {path: Qwen/Qwen3-4B, backend: fsdp, mb_spec: {max_tokens_per_mb: 4096}}
        train_dataset: {batch_size: 64, type: sft}
    """
    assert_reads(job_of("job.yaml", text), dp=4, zero=3, token_budget=4096)


VERL = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=Qwen/Qwen3-4B"


def test_an_agent_fork_counts_its_samples_by_environment():
    command = f"{VERL} algorithm.adv_estimator=grpo data.train_batch_size=256"
    grouped = f"{command} env.rollout.n=8 actor_rollout_ref.actor.ppo_mini_batch_size=512"
    assert_reads(job_of("job.sh", grouped), samples_per_prompt=8, minibatches=4)
    assert_reads(job_of("job.sh", f"{command} env.rollout.n=-1"), samples_per_prompt=1)
    more = "actor_rollout_ref.actor.use_ref=True actor_rollout_ref.rollout.response_length=96"
    assert_reads(job_of("job.sh", f"{command} {more}"), has_reference=True, response_len=96)


def test_remaxs_reference_is_reported_as_unpriced():
    job = job_of("job.sh", f"{VERL} algorithm.adv_estimator=remax algorithm.use_kl_in_reward=True")
    assert job.read["has_reference"]
    assert "not priced" in job.assumed["algorithm.use_kl_in_reward"]


def test_a_forks_uneven_stages_can_start():
    command = f"{MEGATRON} --num-layers 5 --pipeline-model-parallel-size 2"
    assert job_of("job.sh", command).fault
    assert not job_of("job.sh", f"{command} --pipeline-model-parallel-blocks 3,2").fault


def test_a_sequence_is_its_source_and_its_target():
    command = (
        "python tune.py --model_name_or_path /<yours>/Qwen3-4B --per_device_train_batch_size 1 "
        "--max_source_length 64 --max_target_length 512"
    )
    assert_reads(job_of("job.sh", command), seq_len=576, layers=36)


def test_axolotls_expert_ranks_come_on_top_of_its_shards():
    text = """\
        base_model: Qwen/Qwen3-30B-A3B
        sequence_len: 1024
        micro_batch_size: 1
        fsdp_version: 2
        expert_parallel_size: 4
        dp_shard_size: 2
    """
    assert_reads(job_of("job.yaml", text), gpus=8, dp=8, ep=4)


@pytest.mark.parametrize(
    ("option", "device"), [("--partition=gpuA40x4", "a40"), ("--gpus-per-node=mi250:8", "mi250x")]
)
def test_sites_names_for_devices(option, device):
    assert_reads(job_of("job.sh", f"#SBATCH {option}\n{MEGATRON}"), device=device)


def test_a_device_that_we_lack_is_named():
    job = job_of("job.sh", f"#SBATCH --gres=gpu:p100:8\n{MEGATRON}")
    assert "asks for p100" in job.assumed["device"]
    job = job_of("job.sh", f"#SBATCH --gres=gpu:8\n{MEGATRON}")
    assert "names no device" in job.assumed["device"]


def test_errors_name_the_likely_slip():
    with pytest.raises(InputError, match="does the line before lack"):
        job_of("job.sh", "python train.py --actor-num-nodes 1\n --hf-checkpoint /Qwen3-4B")
    with pytest.raises(InputError, match="inside a Python program"):
        job_of("train.py", "def main():\n    pass\n")


def test_a_secret_that_a_config_refers_to_is_not_shown(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "q7Zp0123456789abcdef")
    with pytest.raises(InputError, match=r"the model \W*redacted"):
        job_of("job.yaml", "policy: {model_name: '${oc.env:MY_API_KEY}'}")


TRAINER = "tune.py --model_name_or_path Qwen/Qwen3-4B --per_device_train_batch_size 2"
TRL = "trl sft --model_name_or_path Qwen/Qwen3-4B --dataset_name mine"


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        (f"deepspeed --include a:0,1@b:2,3 {TRAINER}", {"gpus": 4, "gpus_per_node": 2}),
        (f"deepspeed --include a@b@c {TRAINER}", {"gpus": 24}),
        (f"accelerate launch --gpu_ids 0,3 {TRAINER}", {"gpus": 2}),
        (f"torchrun --nproc 2 {TRAINER} --gradient_accumulation 4", {"global_batch": 16}),
        (f"python {TRAINER} --bf16 yes --fp16 no", {"dtype": "bf16"}),
        (f"python {TRAINER} --full_finetune --lora_r 8", {"lora_rank": 0}),
        (f"{TRL} --no_gradient_checkpointing", {"recompute": "none"}),
        (f"{TRL} --accelerate_config zero3 --num_processes 4", {"gpus": 4, "zero": 3}),
        (f"{TRL} --accelerate_config mine.yaml", {"gpus": 6, "zero": 1}),
        (
            "CUDA_VISIBLE_DEVICES=0,1 NNODES=3 lmf train --model_name_or_path qwen3-4b",
            {"gpus": 6},
        ),
    ],
)
def test_the_launchers_and_parsers_around_the_trainer(command, facts):
    Path("mine.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 6\ndeepspeed_config: {zero_stage: 1}"
    )
    assert_reads(job_of("job.sh", command), **facts)


def test_torchtitan_accumulates_over_runs_of_its_pipeline():
    text = """\
        model = {name = "llama3", flavor = "8B"}
        training = {local_batch_size = 4, global_batch_size = 128}
        parallelism = {pipeline_parallel_degree = 2}
    """
    job = job_of("job.toml", text, gpus=8)
    assert_reads(job, dp=4, pp=2, global_batch=128, micro_batch=1)
    assert not job.fault
    assert "training.global_batch_size" in job.assumed


@pytest.mark.parametrize(
    "command",
    [
        "torchrun -m torchtitan.train --model.name llama3 --model.flavor 8B --training.dtype {}",
        MAXTEXT + " weight_dtype={}",
    ],
)
@pytest.mark.parametrize(("dtype", "bytes_each"), [("float32", 12), ("bfloat16", 6)])
def test_pure_bf16_halves_the_sharded_states(command, dtype, bytes_each):
    found = job_of("job.sh", command.format(dtype), gpus=8).estimate()[0]
    kept_bytes = found.memory_parts["weights"] + found.memory_parts["optimizer"]
    assert 8 * kept_bytes / found.call.model.parameters == pytest.approx(bytes_each, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "bytes_each"),
    [
        ("per_device_train_batch_size: 1\nbf16: true", 12),
        ("per_device_train_batch_size: 1\nbf16: true\ntorch_dtype: bfloat16", 6),
        ("stage: sft\nfinetuning_type: full\npure_bf16: true", 6),
        ("base_model: qwen3-4b\nsequence_len: 512\noptimizer: adamw_8bit", 4),
    ],
)
def test_a_model_loaded_in_16_bits_has_no_master_weights_under_ddp(settings, bytes_each):
    found = job_of("job.yaml", f"model_name_or_path: qwen3-4b\n{settings}", gpus=1).estimate()[0]
    kept_bytes = found.memory_parts["weights"] + found.memory_parts["optimizer"]
    assert kept_bytes / found.call.model.parameters == pytest.approx(bytes_each, rel=0.05)


def test_trls_grpo_has_no_logits_for_prompts():
    def logits_bytes(prompt_len):
        text = f"{GRPO}max_prompt_length: {prompt_len}\nmax_completion_length: 2048"
        found = job_of("grpo.yaml", text, gpus=1).estimate(only="actor_train")
        return found[0].memory_parts["logits"]

    assert logits_bytes(2048) == pytest.approx(logits_bytes(16), rel=0.02)


def test_verls_reward_model_leaves_its_gpus_while_it_is_idle():
    command = f"{VERL} reward_model.enable=True reward_model.model.path=qwen3-4b"

    def held_bytes(more):
        found = job_of("job.sh", f"{command} {more}").estimate(only="reward_score")
        return found[0].static_bytes

    assert held_bytes("") == 0 < held_bytes("reward_model.rollout.free_cache_engine=False")

"""Advice on users' own jobs: what it changes, what it leaves alone, and the copies it writes."""

import json
import random
import stat
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from meshwright import InputError, MeshwrightError, advise_job, read_job
from meshwright.cli import main
from meshwright.experiments.advice.plans import plan_of_job

LLAMA_8B = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
    "--group-query-attention --num-query-groups 8 --swiglu --vocab-size 128256 "
    "--untie-embeddings-and-output-weights"
)
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SAME_WORK = ("model", "flow", "gpus", "dtype", "lora_rank", "seq_len", "global_batch")
SAME_WORK += ("samples_per_prompt", "minibatches", "response_len", "has_reference", "has_critic")


def megatron(tp=8, pp=1, micro_batch=1, extra=FULL, seq_len=4096):
    return {
        "train.sh": f"""\
        #!/bin/bash
        #SBATCH --nodes=2
        export CUDA_DEVICE_MAX_CONNECTIONS=1
        TP={tp}  # as in the last run
        srun torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py {LLAMA_8B} \\
          --tensor-model-parallel-size $TP --pipeline-model-parallel-size {pp} \\
          --micro-batch-size {micro_batch} --global-batch-size 256 --seq-length {seq_len} \\
          --bf16 --use-distributed-optimizer --save ckpt {extra}
        """
    }


def random_megatron(pick):
    extra = pick([FULL, "--recompute-activations", "--ckpt-format torch_dist", ""])
    return megatron(pick([4, 8]), pick([1, 2]), pick([1, 8]), extra)


def megatron_deepspeed(pick):
    return {
        "train.sh": f"""\
        MICRO={pick([1, 2])}
        cat > ds.json <<EOT
        {{"train_micro_batch_size_per_gpu": $MICRO, "zero_optimization": {{"stage": 1}}}}
        EOT
        deepspeed --num_gpus 8 pretrain_gpt.py --num-layers 24 --hidden-size 2048 --fp16 \\
          --num-attention-heads 16 --seq-length 1024 --tensor-model-parallel-size {pick([2, 4])} \\
          --micro-batch-size $MICRO --global-batch-size 256 --checkpoint-activations \\
          --deepspeed --deepspeed_config ds.json
        """
    }


def torchtitan(pick):
    old = pick([True, False])
    tp = f"tensor_parallel_degree = {pick([4, 8])}"
    return {
        "job.toml": f"""\
        [model]
        name = "llama3"
        flavor = "8B"
        [training]
        {"batch_size" if old else "local_batch_size"} = {pick([2, 4])}
        seq_len = 4096
        {"" if old else "[parallelism]"}
        {tp}
        [activation_checkpoint]
        mode = 'full'
        """
    }


def maxtext(pick):
    command = "srun python3 -m MaxText.train base.yml model_name=llama2-7b hardware=gpu"
    batch = f"per_device_batch_size={pick([0.5, 1])} max_target_length={pick([2048, 4096])}"
    return {"train.sh": f"#SBATCH -N 2\n{command} {batch} ici_tensor_parallelism={pick([2, 4])}\n"}


def trainer(pick):
    return {
        "train.sh": f"""\
        deepspeed --num_gpus 8 train.py --model_name_or_path Qwen/Qwen3-{pick(["1.7B", "4B"])} \\
          --per_device_train_batch_size 1 --gradient_accumulation_steps {pick([4, 8])} --bf16 \\
          --gradient_checkpointing {pick(["", "True"])} --model_max_length 1024 --deepspeed ds.json
        """,
        "ds.json": '{"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}',
    }


def trl(pick):
    return {
        "train.sh": "accelerate launch --config_file fsdp.yaml sft.py --config sft.yaml",
        "sft.yaml": f"""\
        model_name_or_path: Qwen/Qwen3-4B
        per_device_train_batch_size: 1  # to be safe
        gradient_accumulation_steps: {pick([4, 16])}
        dataset_name: ours
        max_length: {pick([512, 1024])}
        """,
        "fsdp.yaml": "distributed_type: FSDP\nnum_processes: 8\nfsdp_config:\n"
        "  fsdp_sharding_strategy: FULL_SHARD\n",
    }


def axolotl(pick):
    return {
        "job.yaml": f"""\
        base_model: Qwen/Qwen3-4B
        sequence_len: 1024
        adapter: lora
        lora_r: 16
        micro_batch_size: {pick([1, 128])}
        gradient_accumulation_steps: 8
        gradient_checkpointing: true
        """
    }


def llamafactory(pick):
    settings = {"model_name_or_path": "Qwen/Qwen3-4B", "stage": "sft", "finetuning_type": "lora"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": pick([4, 8])}
    return {"job.json": json.dumps(settings | {"bf16": True, "cutoff_len": 1024}, indent=2)}


def verl(pick):
    actor = "actor_rollout_ref.actor"
    on_megatron = f"model_engine=megatron {actor}.megatron.tensor_model_parallel_size=2"
    return {
        "train.sh": f"""\
        python3 -m verl.trainer.main_ppo algorithm.adv_estimator={pick(["grpo", "gae"])} \\
          data.train_batch_size=256 actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B \\
          critic.model.path=Qwen/Qwen2.5-1.5B critic.ppo_micro_batch_size_per_gpu=1 \\
          {actor}.ppo_mini_batch_size=64 {actor}.ppo_micro_batch_size_per_gpu=1 \\
          {actor}.use_kl_loss=True actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1 \\
          actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4 \\
          {pick(["", on_megatron])}
        """
    }


def verl_sft(pick):
    command = "torchrun --nproc_per_node 8 -m verl.trainer.fsdp_sft_trainer"
    model = f"model.partial_pretrain=Qwen/Qwen2.5-{pick(['0.5B', '1.5B'])}"
    return {"train.sh": f"{command} {model} data.micro_batch_size_per_gpu=1\n"}


def slime(pick):
    placement = pick(["--colocate", "--rollout-num-gpus 4"])
    return {
        "train.sh": f"""\
        PERF=(--tensor-model-parallel-size 4 --sequence-parallel {FULL})
        ray job submit -- python3 train.py {LLAMA_8B} "${{PERF[@]}}" --actor-num-gpus-per-node 4 \\
          {placement} --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256 \\
          --rollout-max-response-len 2048 --sglang-mem-fraction-static 0.3 \\
          --use-dynamic-batch-size --max-tokens-per-gpu 4096 --hf-checkpoint /models/Llama-3-8B
        """
    }


def areal(pick):
    rollout = pick([2, 6])
    own = f"  backend: fsdp:d{8 - rollout}\nrollout:\n  backend: sglang:d{rollout}"
    older = f"allocation_mode: sglang.d{rollout}p1t1+d{8 - rollout}p1t1\nrollout:"
    return {
        "job.yaml": "cluster: {n_nodes: 1}\ntrain_dataset: {batch_size: 192, max_length: 512}\n"
        "gconfig: {n_samples: 4, max_new_tokens: 1024}\nactor:\n  path: Qwen/Qwen2.5-1.5B\n"
        "  kl_ctl: 0\n  gradient_checkpointing: true\n  mb_spec: {max_tokens_per_mb: 2048}\n"
        f"{pick([own, older])}\n  max_head_offpolicyness: 2\n"
    }


def nemo_rl(pick):
    return {
        "job.yaml": f"""\
        defaults: base.yaml
        policy:
          model_name: Qwen/Qwen2.5-1.5B
          dtensor_cfg:
            tensor_parallel_size: {pick([1, 2])}
        cluster: {{gpus_per_node: 8}}
        """,
        "base.yaml": """\
        grpo: {num_prompts_per_step: 64}
        policy:
          max_total_sequence_length: 2048
          train_micro_batch_size: 1
          dtensor_cfg: {enabled: true, activation_checkpointing: true}
          sequence_packing:
            train_mb_tokens: ${mul:${policy.max_total_sequence_length}, 1}
        """,
    }


JOBS = [random_megatron, megatron_deepspeed, torchtitan, maxtext, trainer, trl, axolotl]
JOBS += [llamafactory, verl, verl_sft, slime, areal, nemo_rl]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)


def store(files):
    """Write a job's files, and return the name of the first."""
    for name, text in files.items():
        Path(name).write_text(dedent(text))
    return next(iter(files))


def mw(*arguments):
    return CliRunner().invoke(main, arguments)


def settings(advice):
    return {change.setting: change.new for change in advice.changes}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make", JOBS)
def test_a_written_copy_reads_back_as_the_plan(make, seed):
    name = store(make(random.Random(seed).choice))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    advice = advise_job(name)
    assert advice.outcome in ("faster", "made_to_fit")
    copy = read_job(advice.write(f"fast{Path(name).suffix}")[0])

    plan = plan_of_job(copy, copy.estimate())
    assert plan.calls == advice.plan.calls
    assert plan.iteration_s == advice.plan.iteration_s
    assert plan.verdict != "does_not_fit"
    assert [copy.read.get(k) for k in SAME_WORK] == [advice.job.read.get(k) for k in SAME_WORK]
    assert {path: path.read_bytes() for path in before} == before
    if advice.outcome == "faster":
        assert advise_job(f"fast{Path(name).suffix}").outcome == "leave"


def test_advice_is_in_the_files_own_words_with_line_and_reason():
    store(megatron())
    text = mw("plan", "train.sh").output
    assert text.startswith("Your job: llama-3-8b on 16 x h100, Megatron.")
    (line,) = (line for line in text.splitlines() if "TP=8" in line)
    assert line.split()[:3] == ["train.sh:4", "TP=8", "->"]
    assert line.endswith("less tensor-parallel traffic")
    assert "Convert checkpoints to the new tp" in text
    assert "--fp8-format hybrid" in text.partition("Further options")[2]


def test_a_model_that_is_only_a_shape_goes_by_its_size_and_fp8_mfu_names_its_peak():
    script = megatron(extra="--fp8-format hybrid")["train.sh"]
    store({"train.sh": script.replace("--num-layers 32", "--num-layers 16")})
    assert mw("plan", "train.sh").output.startswith("Your job: a model of 4.55B parameters on 16")
    assert "% of the bf16 peak." in mw("estimate", "train.sh").output


def test_the_json_has_the_job_as_it_is_the_changes_and_the_whole_run():
    store(megatron())
    found = json.loads(mw("plan", "train.sh", "--json", "--tokens", "1T").stdout)
    estimate = json.loads(mw("estimate", "train.sh", "--json").stdout)
    assert found["current"]["iteration_s"] == pytest.approx(estimate["time_s"])
    assert found["current"]["verdict"] == estimate["verdict"]
    assert found["verdict"] == "fits"
    assert (
        found["iteration_s"] * 1e12 / (256 * 4096) < found["total_s"] < found["current"]["total_s"]
    )
    change = found["changes"][0]
    assert [change[key] for key in ("setting", "old", "file", "line")] == [
        *("--tensor-model-parallel-size", 8, "train.sh", 4)
    ]


def test_no_advised_knob_can_be_left_out():
    advice = advise_job(store(megatron(extra="")))
    assert advice.plan.iteration_s <= 1.04 * advice.best_s
    held = advise_job("train.sh", tp=8)
    assert "--tensor-model-parallel-size" not in settings(held)
    assert held.plan.iteration_s > 1.04 * advice.best_s


def test_a_pin_becomes_a_change():
    advice = advise_job(store(megatron()), tp=4)
    assert settings(advice)["--tensor-model-parallel-size"] == 4
    assert advice.current.calls["train"].layout.tp == 8
    assert "TP=8 -> TP=2" in mw("plan", "train.sh", "--tp", "2").output
    layout = advise_job("train.sh", dp=4).plan.calls["train"].layout
    assert (layout.dp, layout.gpus) == (4, 16)


def test_a_job_that_does_not_fit_gets_the_least_change():
    advice = advise_job(store(megatron(tp=2, micro_batch=8, extra="--sequence-parallel")))
    assert (advice.current.verdict, advice.plan.verdict) == ("does_not_fit", "fits")
    assert len(advice.changes) == 1


def test_a_job_that_nothing_makes_fit_is_refused_and_not_written():
    store(megatron())
    result = mw("plan", "train.sh", "--model", "llama-3.1-405b", "--write", "fast.sh", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (1, "does_not_fit")
    assert not Path("fast.sh").exists()


def test_a_job_that_cannot_start_gets_the_engines_arithmetic():
    result = mw("plan", store(megatron(pp=4)))
    assert result.exit_code == 2
    assert "tp 8 x pp 4" in result.stderr


def test_tp_is_not_raised_where_megatron_would_refuse_to_start():
    text = megatron(tp=1, seq_len=8192, extra="")["train.sh"]
    advice = advise_job(store({"train.sh": text.replace("export CUDA", "# export CUDA")}))
    assert advice.outcome == "made_to_fit"
    assert advice.plan.calls["train"].layout.tp == 1


@pytest.mark.parametrize("device, is_offered", [("h100", True), ("h100-pcie", False)])
def test_deepep_is_offered_only_with_nvlink(device, is_offered):
    text = """\
    torchrun --nnodes 4 --nproc_per_node 8 pretrain_gpt.py --num-layers 48 --hidden-size 2048 \\
      --num-attention-heads 32 --num-experts 128 --moe-ffn-hidden-size 768 --moe-router-topk 8 \\
      --expert-model-parallel-size 16 --decoder-last-pipeline-num-layers 48 --seq-length 4096 \\
      --micro-batch-size 1 --global-batch-size 256 --bf16 --swiglu --use-distributed-optimizer
    """
    advice = advise_job(store({"train.sh": text}), device=device)
    assert any("deepep" in option.how for option in advice.further) == is_offered


def test_a_setting_that_only_advice_computes_with_must_be_a_number():
    text = slime(max)["train.sh"].rstrip() + " --log-probs-max-tokens-per-gpu 16k"
    with pytest.raises(InputError, match=r"train.sh:\d+: --log-probs-max-tokens-per-gpu 16k is no"):
        advise_job(store({"train.sh": text}))


def test_older_releases_get_only_their_own_settings():
    older = advise_job(store(megatron_deepspeed(max)))
    assert not any("overlap" in name or "recompute" in name for name in settings(older))
    titan = advise_job(store(torchtitan(max)))
    assert {"training.tensor_parallel_degree", "training.batch_size"} <= settings(titan).keys()
    assert not any(name.startswith(("parallelism", "compile")) for name in settings(titan))
    assert "training.global_batch_size" not in settings(titan)


def test_a_config_that_others_build_on_is_left_alone_and_found_from_any_folder():
    advice = advise_job(store(nemo_rl(min)))
    assert {change.file for change in advice.changes} == {"job.yaml"}
    (copy,) = advice.write("elsewhere/fast.yaml")
    assert read_job(copy).estimate()[0].step.iteration_s == advice.plan.iteration_s


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("target", ["train.sh", "ds.json"])
@pytest.mark.parametrize("flag", ["--write", "--html"])
def test_no_input_is_overwritten(link, target, flag):
    store(files := trainer(min))
    if link:
        link(Path("other"), target)
    assert mw("plan", "train.sh", flag, "other" if link else target).exit_code == 2
    assert Path(target).read_text() == dedent(files[target])


def test_a_copy_keeps_its_mode_and_comments_and_brings_its_configs():
    Path(store(trl(min))).chmod(0o750)
    result = mw("plan", "train.sh", "--write", "fast.sh")
    assert stat.S_IMODE(Path("fast.sh").stat().st_mode) == 0o750
    assert "Wrote fast.sft.yaml" in result.stderr
    assert "--config fast.sft.yaml" in Path("fast.sh").read_text()
    assert "# to be safe" in Path("fast.sft.yaml").read_text()


def test_a_command_is_advised_and_written_as_a_script():
    words = dedent(verl_sft(min)["train.sh"]).split()
    assert mw("plan", "--write", "fast.sh", "--", *words).exit_code == 0
    assert read_job("fast.sh").read["micro_batch"] > 1


def test_the_page_shows_both_jobs_and_keeps_text_as_text():
    name = store({"a<b>.sh": megatron()["train.sh"]})
    mw("plan", name, "--html", "page.html")
    page = Path("page.html").read_text()
    assert all(text in page for text in ("proposed", "<span>TP=8</span>", "a&lt;b&gt;.sh:4"))
    assert "<b>.sh" not in page


def test_several_sizes_are_each_advised():
    found = json.loads(mw("plan", store(megatron()), "--gpus", "8,32", "--json").stdout)
    small, large = (size["iteration_s"] for size in found["sizes"])
    assert 3 < small / large < 4.5


def megatron_log(step_s, tp=8, micro_batch=1, ending=""):
    values = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "bf16": True}
    values |= {"seq_length": 4096, "global_batch_size": 256, "world_size": 16, "vocab_size": 32000}
    values |= {"tensor_model_parallel_size": tp, "micro_batch_size": micro_batch}
    values |= {"use_distributed_optimizer": True, "overlap_param_gather": False}
    lines = ["------------------------ arguments ------------------------"]
    lines += [f"  {name} {'.' * 12} {value}" for name, value in values.items()]
    lines += ["-------------------- end of arguments ---------------------"]
    lines += [
        f" iteration {n}/ 100 | consumed samples: {256 * n} | elapsed time per iteration (ms): "
        f"{1000 * step_s} | global batch size: 256 | lm loss: 2.5E+00 |"
        for n in range(1, 13)
    ]
    return store({"job.log": "\n".join([*lines, ending])})


def test_a_log_anchors_the_prediction():
    predicted_s = advise_job(megatron_log(10)).predicted.iteration_s
    near, far = (advise_job(megatron_log(round(k * predicted_s, 1))) for k in (1.2, 30))
    assert near.current.iteration_s == pytest.approx(1.2 * predicted_s, rel=0.01)
    assert near.outcome == "faster"
    # Most of such a step goes on something that no layout shortens.
    assert far.outcome == "leave"
    with pytest.raises(InputError, match="no file to edit"):
        near.write("fast.sh")


def test_flags_that_make_it_another_job_lift_the_anchor():
    assert advise_job(megatron_log(10), gpus=16).anchor.step_s == 10
    assert advise_job("job.log", gpus=32).anchor.step_s is None
    assert advise_job("job.log", device="b200").anchor.step_s == 10
    named = megatron_log(10, ending="GPU 0: NVIDIA H100 80GB HBM3")
    assert advise_job(named, device="h100").anchor.step_s == 10
    assert advise_job(named, device="b200").anchor.step_s is None


def test_a_job_that_ran_is_never_said_not_to_fit():
    advice = advise_job(megatron_log(10, tp=1, micro_batch=16))
    assert (advice.predicted.verdict, advice.current.verdict) == ("does_not_fit", "tight")


def test_a_job_that_ran_out_of_memory_is_made_smaller():
    oom = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
    advice = advise_job(megatron_log(10, tp=4, micro_batch=2, ending=oom))
    assert (advice.predicted.verdict, advice.outcome) == ("fits", "made_to_fit")


def test_a_report_on_a_log_has_the_prediction_and_the_same_advice():
    advice = mw("plan", megatron_log(9)).output
    text = mw("report", "job.log", "--html", "page.html").stdout
    assert "measured/predicted" in text
    assert text.endswith(advice)
    assert "less tensor-parallel traffic" in Path("page.html").read_text()
    found = json.loads(mw("report", "job.log", "--json").stdout)
    assert found["predicted_step_s"] == found["advice"]["current"]["predicted_s"] != 9


def test_a_recipe_with_a_model_is_planned_and_one_with_only_a_command_is_advised():
    store(megatron())
    role = "cluster: {device: h100, nodes: 2, gpus_per_node: 8}\n"
    role += "roles: {train: {per: node, run: [bash, train.sh]}}\n"
    store({"bare.yaml": role, "planned.yaml": f"model: qwen3-4b\n{role}"})
    assert "TP=8 -> TP=" in mw("plan", "bare.yaml").output
    found = json.loads(mw("plan", "planned.yaml", "--json").stdout)
    assert (found["flow"]["calls"][0]["model"]["name"], found["changes"]) == ("qwen3-4b", [])
    assert mw("plan", "planned.yaml", "--write", "fast.yaml").exit_code == 2
    with pytest.raises(MeshwrightError, match="leaves its layout to the planner"):
        advise_job(store({"own.yaml": "model: qwen3-4b\nroles: {train: {engine: megatron}}"}))


def test_gpus_that_only_the_layout_implies_stay_as_they_are():
    command = f"python pretrain_gpt.py {LLAMA_8B} --seq-length 4096 --micro-batch-size 1 --bf16"
    layout = "--tensor-model-parallel-size 8 --pipeline-model-parallel-size 4"
    advice = advise_job(f"{command} {layout} --global-batch-size 32".split())
    assert (advice.outcome, advice.plan.gpus) == ("faster", 32)
    assert advice.plan.calls["train"].layout.dp > 1

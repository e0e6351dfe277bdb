"""How the user's settings, file and arguments join a plan, and what each engine refuses."""

import json
from dataclasses import replace

import pytest
from engines.cases import by_hand, job, plain_plan
from engines.readers import assignments, flags
from ruamel.yaml import YAML

from meshwright.base.errors import InputError
from meshwright.base.launch import late
from meshwright.base.units import GIB
from meshwright.engines import Role, SettingError, find_engine
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, WrittenCall
from meshwright.spec.layout import Layout

_SERVER = {"actor_generate": Layout(dp=8)}


def command(name, settings=None, run=("python3", "mine.py"), plan=None, **options):
    role = Role("r", run, settings=settings or {}, plan=plan or plain_plan(name), **options)
    return find_engine(name).command(role)


def refusal(name, *args, **options):
    with pytest.raises(SettingError) as error:
        command(name, *args, **options)
    return error.value.key, str(error.value)


def test_flags_follow_the_type_of_a_setting():
    settings = {"lr": 3e-4, "--data-path": [1, "a b"], "mock_data": True, "x": "-y", "no": None}
    argv = " | ".join(command("megatron", settings, args=("--last",)).argv)
    assert "--lr | 0.0003 | --data-path | 1 | a b | --mock-data | --x=-y | --" in argv
    assert argv.endswith("--last") and "--no |" not in argv


def test_a_default_gives_way_to_a_setting_or_an_argument():
    assert flags(command("megatron").argv)["log-interval"] == 1
    assert flags(command("megatron", {"log_interval": 5}).argv)["log-interval"] == 5
    assert flags(command("megatron", run=("x", "--log-interval", "7")).argv)["log-interval"] == 7
    assert "--log-throughput" not in command("megatron", {"log_throughput": False}).argv


def test_a_false_that_cannot_be_passed_on_is_pointed_out():
    assert any("rope-fusion" in note for note in command("megatron", {"rope_fusion": False}).notes)


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("megatron", {"tensor_model_parallel_size": 2}, ("tensor_model_parallel_size",)),
        ("megatron", {"use-torch-fsdp2": True}, ("use-torch-fsdp2",)),
        ("deepspeed", {"zero_optimization": {"stage": 1}}, ("zero_optimization", "stage")),
        ("deepspeed", {"zero_optimization": False}, ("zero_optimization",)),
        ("deepspeed", {"train_batch_size": {"x": 1}}, ("train_batch_size", "x")),
        ("torchtitan", {"training.seq-len": 8}, ("training.seq-len",)),
        ("maxtext", {"ici_fsdp_parallelism": 3}, ("ici_fsdp_parallelism",)),
        ("verl", {"trainer": {"++nnodes": 9}}, ("trainer", "++nnodes")),
        ("slime", {"advantage_estimator": "ppo"}, ("advantage_estimator",)),
        ("areal", {"critic.eps_clip": 0.5}, ("critic.eps_clip",)),
    ],
)
def test_a_setting_cannot_contradict_the_plan(name, settings, key):
    found, message = refusal(name, settings)
    assert found == ("settings", *key) and "contradicts the plan" in message


def test_a_setting_may_agree_with_the_plan():
    assert command("megatron", {"num_layers": 32}) == command("megatron")
    assert flags(command("megatron", args=("--num-layers", "32")).argv)["num-layers"] == 32


@pytest.mark.parametrize(
    ("name", "word", "complaint"),
    [
        ("megatron", "--micro-batch-size=4", "micro-batch-size: 4 contradicts"),
        ("verl", "trainer.nnodes=3", "trainer.nnodes: 3 contradicts"),
        ("deepspeed", "--deepspeed_config", "would compete"),
        ("mindspeed", "mine.yaml", "never see the plan"),
    ],
)
def test_nor_can_an_argument(name, word, complaint):
    for options in ({"run": ("x", word)}, {"args": (word,)}):
        assert complaint in refusal(name, **options)[1]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("megatron", {"min_lr": 1, "min-lr": 2}), ("deepspeed", {"a": 1, "a.b": 2})],
)
def test_a_setting_given_twice_is_named(name, settings):
    assert "set twice" in refusal(name, settings)[1]


def test_an_argument_after_the_dashes_beats_a_setting_but_one_in_run_is_a_mistake():
    assert flags(command("megatron", {"lr": 1}, args=("--lr", "2")).argv)["lr"] == 2
    assert "set twice" in refusal("megatron", {"lr": 1}, run=("x", "--lr", "2"))[1]


def test_a_deepspeed_scripts_arguments_are_its_own():
    run = ("x", "--bf16", "--gradient_accumulation_steps", "4", "args.yaml")
    assert command("deepspeed", run=run).files == command("deepspeed").files


def test_maxtext_leaves_to_the_users_file_what_the_plan_does_not_decide():
    usual = assignments(command("maxtext").argv[2:])
    own = assignments(command("maxtext", run=("python3", "train.py", "mine.yml")).argv[3:])
    assert usual.keys() - own.keys() >= {"run_name", "base_output_directory", "attention"}
    assert own["override_model_config"] and own["base_emb_dim"] == 4096


def test_the_usual_program_starts_only_with_all_that_it_needs():
    assert "lr, tokenizer-type, data-path" in refusal("megatron", {"train_samples": 9}, run=())[1]
    settings = {"train_iters": 9, "lr": 1, "tokenizer_type": "NullTokenizer", "mock_data": True}
    assert command("megatron", settings, run=()).argv[:2] == ("python3", "pretrain_gpt.py")
    assert refusal("deepspeed", run=())[0] == ("run",)
    assert refusal("maxtext", per="job")[0] == ("per",)
    assert refusal("maxtext", per="gpu", run=("./train.sh",))[0] == ("run",)


def test_the_plan_is_laid_over_the_users_own_file(tmp_path):
    own = {
        "train_batch_size": "auto",
        "steps_per_print": 50,
        "gradient_clipping": 1,
        "patterns": {"layers.0": float("inf")},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8},
    }
    (tmp_path / "ds.json").write_text(json.dumps(own))
    settings = {"config": "ds.json", "config_flag": "--deepspeed", "gradient_clipping": 0.5}
    made = command("deepspeed", settings, workdir=tmp_path, folder=tmp_path / "r")
    config = json.loads(made.files["deepspeed.json"])
    assert made.argv[2:4] == ("--deepspeed", str(tmp_path / "r/deepspeed.json"))
    assert made.argv[4:6] == ("--per_device_train_batch_size", "1")
    assert config["zero_optimization"].items() >= {"stage": 3, "reduce_bucket_size": 5e8}.items()
    assert (config["steps_per_print"], config["gradient_clipping"]) == (50, 0.5)
    export = find_engine("deepspeed").export(plain_plan("deepspeed"), settings, workdir=tmp_path)
    assert export.files == made.files
    assert config["patterns"] == own["patterns"]
    assert config["train_batch_size"] == 64 and not {"config", "config_flag"} & config.keys()
    assert [note for note in made.notes if "ds.json" in note] == [
        "zero_optimization.stage is 3 in the plan, in place of 2 in ds.json."
    ]


def test_a_bad_file_of_the_users_is_named(tmp_path):
    (tmp_path / "a.yaml").write_text("a: [1\nb: 2\n")
    (tmp_path / "empty.yaml").touch()
    for name in ("a.yaml", "absent.json", "empty.yaml"):
        with pytest.raises(InputError, match=name):
            command("mindspeed", {"config": name}, workdir=tmp_path)


def test_mindspeeds_file_reads_the_same_in_yaml_1_1(tmp_path):
    (tmp_path / "mm.yaml").write_text(
        "model: {model_name_or_path: &path /m, note: no}\n"
        "data: {tokenizer: *path}\n"
        "training: {lr: 1e-5}\n"
        "parallel: {fsdp_plan: {apply_modules: [vision_tower]}}\n"
    )
    text = command("mindspeed", {"config": "mm.yaml"}, workdir=tmp_path).files["mindspeed.yaml"]
    config = YAML(typ="safe").load(text)
    assert "lr: 1.0e-05" in text and "note: 'no'" in text and config["data"]["tokenizer"] == "/m"
    assert config["parallel"]["fsdp_plan"]["apply_modules"] == ["vision_tower"]


def test_a_secret_never_reaches_a_file():
    assert refusal("deepspeed", {"comet": {"api_key": late("KEY")}})[0][1:] == ("comet", "api_key")


@pytest.mark.parametrize("name", ["megatron", "torchtitan", "maxtext", "verl", "slime", "areal"])
def test_in_an_argument_it_is_left_for_the_agent_to_fill_in(name):
    assert any(late("KEY") in word for word in command(name, {"token": late("KEY")}).argv)


def test_a_key_is_added_with_hydras_plus_from_any_depth():
    assert "+data.extra.depth=2" in command("verl", {"data": {"extra": {"+depth": 2}}}).argv


def test_torchtitans_subcommand_follows_every_other_flag():
    settings = {"activation_checkpoint": {"debug": True}, "checkpoint": {"enable": False}}
    argv = command("torchtitan", settings, args=("--training.steps", "5")).argv
    assert "--checkpoint.no_enable" in argv and "--checkpoint.enable" not in argv
    assert argv[-4:] == (
        "--training.steps",
        "5",
        "activation-checkpoint:none",
        "--activation_checkpoint.debug",
    )


def test_torchtitan_asks_for_a_config_function_where_it_ships_none():
    plan = by_hand("torchtitan", job("qwen3-8b"), {"*": Layout(dp=8, zero=3)})
    assert "module, config" in refusal("torchtitan", run=(), plan=plan)[1]


def test_deepseeks_61_layers_make_uneven_stages():
    layout = Layout(dp=64, pp=16, ep=64, zero=1)
    found = flags(
        command(
            "megatron", plan=by_hand("megatron", job("deepseek-v3", gpus=1024), {"*": layout})
        ).argv
    )
    assert [found[f"decoder-{end}-pipeline-num-layers"] for end in ("first", "last")] == [4, 1]
    assert found["moe-layer-freq"] == "[0]*3+[1]*58" and found["kv-lora-rank"] == 512


def test_a_checkpoints_constants_are_exported_or_named():
    def export(name, model):
        return command(name, plan=by_hand(name, job(model), {"*": Layout(dp=8)}))

    found = flags(export("megatron", "llama-3.2-1b").argv)
    wanted = {"rotary-base": 500000, "norm-epsilon": 1e-5, "rope-scaling-factor": 32}
    assert found.items() >= wanted.items()
    assert flags(export("megatron", "qwen3-8b").argv).keys() >= {"qk-layernorm", "norm-epsilon"}
    assert "pretrained weights: RoPE scaling." in export("maxtext", "llama-3.2-1b").notes[0]
    assert "RoPE base" in export("megatron", {"layers": 2, "hidden": 64, "heads": 4}).notes[0]


def test_maxtext_keeps_the_talkative_axes_inside_a_node():
    plan = by_hand("maxtext", job(gpus=32), {"*": Layout(dp=8, tp=4, zero=3)})
    made = command("maxtext", plan=plan)
    found = assignments(made.argv[2:])
    assert [found[f"{k}_parallelism"] for k in ("ici_tensor", "ici_fsdp", "dcn_fsdp")] == [4, 2, 4]
    assert made.per == "node" and made.aliases["JAX_COORDINATOR_IP"] == "MASTER_ADDR"


def test_maxtext_takes_no_share_of_a_sequence_that_rounds_away():
    model = {"layers": 2, "hidden": 3136, "heads": 49, "ffn": 49, "vocab": 49}
    plan = by_hand("maxtext", job(model, gpus=49, per_node=7), {"*": Layout(tp=49)})
    assert int(49 * (1 / 49)) == 0
    with pytest.raises(InputError, match="1/49 sequences"):
        command("maxtext", plan=plan)


@pytest.mark.parametrize(
    ("held_gib", "server_gib", "share"), [(0, 5, 0.85), (10, 46, 0.79), (34, 5, 0.49)]
)
def test_a_colocated_server_gets_the_memory_that_training_gives_back(held_gib, server_gib, share):
    plan = by_hand("slime", job(flow="grpo"), {"*": Layout(dp=8, zero=1), **_SERVER})
    device = replace(plan.cluster.device, memory_bytes=80 * GIB)
    for name, static, active in (("actor_train", held_gib, 40), ("actor_generate", 0, server_gib)):
        plan.calls[name] = replace(
            plan.calls[name], static_bytes=static * GIB, active_bytes=active * GIB
        )
    plan = replace(plan, cluster=replace(plan.cluster, device=device))
    assert flags(command("slime", plan=plan).argv)["sglang-mem-fraction-static"] == share


def test_rl_engines_ask_for_ray_where_they_need_it():
    assert command("verl").ray and command("slime").ray and command("areal").ray
    assert not command("areal", {"scheduler": {"type": "local"}}).ray
    settings = dict.fromkeys(
        ("hf_checkpoint", "ref_load", "prompt_data", "rm_type", "num_rollout"), "x"
    )
    assert command("slime", settings, run=()).argv[1] == "train_async.py"


def test_verl_never_scores_with_the_actors_own_checkpoint():
    actor = replace(resolve_model("llama-3-8b"), source="/actor")
    for models, path in (({}, None), ({"reward": replace(actor, source="/rm")}, "/rm")):
        wanted = replace(job(flow="grpo"), model=actor, models=models)
        found = assignments(
            command("verl", plan=by_hand("verl", wanted, {"*": Layout(dp=8)})).argv[2:]
        )
        assert found["actor_rollout_ref.model.path"] == "/actor"
        assert found.get("reward.reward_model.model_path") == path


def test_a_job_has_a_reward_model_only_if_it_asks_for_one():
    verl = find_engine("verl")
    for settings in ({"reward": {"reward_model.enable": True}}, {"reward_model.model.path": "/rm"}):
        assert verl.prepare(verl.prepare(job(flow="grpo"), settings)).without == ()
    assert verl.prepare(job(flow="grpo"), {"reward_model.num_workers": 8}).without == ("reward",)
    assert find_engine("slime").prepare(job(flow="grpo")).without == ("reward",)


_OTHER = resolve_model("qwen3-8b")


@pytest.mark.parametrize(
    ("name", "wanted", "complaint"),
    [
        ("megatron", job("vit-base"), "describe vit-base, a vit model"),
        ("megatron", job("kimi-k2.5"), "train kimi-k2.5's vision tower"),
        ("torchtitan", job("mixtral-8x7b"), "describe mixtral-8x7b"),
        (
            "maxtext",
            job(flow=(WrittenCall("rm", "train", scalar_head=True),)),
            "give rm a scalar head",
        ),
        ("verl", job(flow=(WrittenCall("g", "generate"),)), "run a flow of your own"),
        ("verl", job(flow="grpo", models={"reference": _OTHER}), "run a reference"),
        ("verl", job(flow="grpo", batch=Batch(global_batch=6, minibatches=4)), "cut 6 prompts"),
        ("slime", job(flow="ppo", models={"critic": _OTHER}), "run a critic"),
        ("slime", job(flow="grpo", models={"reward": _OTHER}), "run a reward model"),
        ("areal", job(flow="grpo", gpus=1), "run on one GPU"),
        ("realhf", job(gpus=12, per_node=6), "use nodes of 6 GPUs"),
    ],
)
def test_an_engine_says_what_it_cannot_run(name, wanted, complaint):
    engine = find_engine(name)
    with pytest.raises(InputError, match=f"the {name} engine cannot {complaint}"):
        engine.space(build_flow(engine.prepare(wanted)), wanted.cluster)


def test_a_placement_that_an_engine_lacks_is_refused():
    plan = plain_plan("slime")
    shared = replace(plan.calls["actor_generate"], first_gpu=0)
    narrower = replace(plan.calls["reference_score"], layout=Layout(dp=4, tp=2))
    for change, complaint in (
        ({"actor_generate": shared}, "no way to place"),
        ({"reference_score": narrower}, "need the same degrees"),
    ):
        with pytest.raises(InputError, match=complaint):
            find_engine("slime").export(replace(plan, calls=plan.calls | change))

"""The RL engines' exports, their refusals, and how they read a user's own settings."""

from dataclasses import replace

import pytest
from engines.cases import RL, by_hand, job
from engines.readers import assignments, flags

from meshwright.base.errors import InputError
from meshwright.engines import Role, SettingError, find_engine
from meshwright.plan.planner import plan_job
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Pin
from meshwright.spec.layout import Layout

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SERVER = Layout(dp=4, tp=2, micro_batch=1000, memory_percent=80)
SMALL = "qwen3-1.7b"


def exported(name, model=SMALL, trainer=None, **options):
    """Return the program and the settings of a plan with 8 GPUs in each role."""
    engine = find_engine(name)
    apart = options.get("regime", "colocated") != "colocated"
    layouts = {"*": trainer or Layout(dp=8), "actor_generate": SERVER}
    layouts["actor_train"] = trainer or Layout(dp=8, zero=1)
    wanted = job(model, "grpo", 16 if apart else 8, **options)
    plan = by_hand(name, wanted, layouts, {"actor_generate": 8 * apart})
    args = [word for word in engine.export(plan).args if name == "slime" or "=" in word]
    return engine.program(plan.flow)[-1:], (flags if name == "slime" else assignments)(args)


@pytest.mark.parametrize(
    ("name", "options", "program", "wanted"),
    [
        (
            "verl",
            {"regime": "colocated", "partial_rollout": True, "offload_trainer": True},
            "verl.trainer.main_ppo",
            {"trainer.v1.trainer_mode": "colocate_async", f"{ACTOR}.megatron.param_offload": True},
        ),
        (
            "verl",
            {"regime": "one-step-off"},
            "verl.experimental.one_step_off_policy.main_ppo",
            {"rollout.nnodes": 1, "actor_rollout_ref.hybrid_engine": False},
        ),
        (
            "verl",
            {"regime": "async", "staleness": 0.5, "batch": Batch(global_batch=64, minibatches=4)},
            "verl.experimental.fully_async_policy.fully_async_main",
            {
                "async_training.staleness_threshold": 0.5,
                "async_training.trigger_parameter_sync_step": 4,
                "async_training.concurrent_samples_per_replica": 125,
                "rollout.total_rollout_steps": None,
                "data.train_batch_size": 0,
            },
        ),
        (
            "slime",
            {"oversample": 1.5, "partial_rollout": True, "batch": Batch(global_batch=64)},
            "train.py",
            {"over-sampling-batch-size": 96, "partial-rollout": True, "colocate": True},
        ),
        (
            "slime",
            {"regime": "async"},
            "train_async.py",
            {"sglang-server-concurrency": 1000, "sglang-mem-fraction-static": 0.8},
        ),
        (
            "nemo-rl",
            {"regime": "async", "staleness": 2, "token_budget": 8192},
            "examples/run_grpo.py",
            {
                "grpo.async_grpo.max_trajectory_age_steps": 2,
                "grpo.async_grpo.in_flight_weight_updates": True,
                "loss_fn.use_importance_sampling_correction": True,
                "policy.sequence_packing.train_mb_tokens": 8192,
            },
        ),
    ],
)
def test_a_regime_has_its_own_program_and_settings(name, options, program, wanted):
    started, found = exported(name, **options)
    assert (started, {key: found[key] for key in wanted}) == ((program,), wanted)


def test_areal_stores_the_reference_in_bf16_and_feeds_its_servers_fully():
    _, found = exported("areal", trainer=Layout(dp=8, zero=3), regime="async", token_budget=8192)
    assert found["ref.optimizer_dtype"] == "bfloat16" and "actor.optimizer_dtype" not in found
    assert found["rollout.max_concurrent_rollouts"] * found["gconfig.n_samples"] == 4000


def test_adapters_keep_full_precision_unless_the_job_says_otherwise():
    for options, dtype in (({}, "fp32"), ({"frozen_dtype": "bf16"}, "bf16")):
        _, found = exported("verl", trainer=Layout(dp=8, zero=3), lora_rank=8, **options)
        assert found[f"{ACTOR}.fsdp_config.model_dtype"] == dtype


@pytest.mark.parametrize("name", ["verl", "slime", "nemo-rl"])
def test_megatron_leaves_the_experts_bias_alone(name):
    _, found = exported(name, "qwen3-30b-a3b")
    assert [value for key, value in found.items() if "bias" in key and "rate" in key] == [0]


def test_slimes_critic_never_saves_over_the_actor():
    layouts = {"*": Layout(dp=8, zero=1), "actor_generate": SERVER}
    layouts |= dict.fromkeys(("reference_score", "critic_score"), Layout(dp=8))
    slime, plan = find_engine("slime"), by_hand("slime", job(SMALL, "ppo"), layouts)
    assert "save" not in flags(slime.export(plan).args)
    assert '"/ckpt-critic"' in slime.export(plan, {"save": "/ckpt/"}).files["critic.yaml"]


def test_verls_trainer_and_rollout_can_share_each_node():
    layouts = {"*": Layout(dp=12, zero=3), "actor_generate": replace(SERVER, dp=2)}
    wanted = job(SMALL, "async-grpo", 16, batch=Batch(global_batch=48))
    export = find_engine("verl").export(by_hand("verl", wanted, layouts, {"actor_generate": 12}))
    found = assignments(export.args)
    pools = [
        [found[f"{pool}.{key}"] for key in ("nnodes", "n_gpus_per_node")]
        for pool in ("trainer", "rollout")
    ]
    assert pools == [[2, 6], [2, 2]]


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("verl", {"regime": "split"}, "no split regime"),
        ("verl", {"regime": "async", "oversample": 2}, "oversample in async-grpo"),
        ("verl", {"token_budget": 4096, "logprob_micro_batch": 4}, "with a token budget"),
        ("slime", {"lora_rank": 8}, "LoRA"),
        ("slime", {"partial_rollout": True}, "without oversampling"),
        ("slime", {"regime": "async", "staleness": 3}, "bound the staleness"),
        ("areal", {"regime": "one-step-off"}, "no one-step-off regime"),
        ("areal", {"staleness": 0.5}, "run 0.5 steps ahead"),
        ("areal", {"packing": False}, "pad its micro-batches"),
        ("nemo-rl", {"kv_cache_dtype": "fp8"}, "fp8 cache beside wider weights"),
        ("nemo-rl", {"regime": "async", "oversample": 2}, "oversample in asynchronous"),
    ],
)
def test_options_that_an_engine_cannot_combine_are_refused(name, options, complaint):
    engine = find_engine(name)
    wanted = engine.prepare(job(SMALL, "grpo", 16, **options))
    with pytest.raises(InputError, match=complaint):
        engine.space(build_flow(wanted), wanted.cluster)


def test_verls_usual_program_cannot_start_an_asynchronous_plan():
    layouts = {"*": Layout(dp=8, zero=3), "actor_generate": SERVER}
    plan = by_hand("verl", job(SMALL, "async-grpo", 16), layouts, {"actor_generate": 8})
    with pytest.raises(SettingError, match="one_step_off_policy"):
        find_engine("verl").command(
            Role("r", ("python3", "-m", "verl.trainer.main_ppo"), plan=plan)
        )


def planned_with(name, settings, **options):
    engine = find_engine(name)
    wanted = job(SMALL, "grpo", 4, **options)
    wanted, space = engine.apply_settings(wanted, Role("r", settings=settings), {})
    plan = plan_job(wanted, space=space, time_limit_s=0.2)
    return plan, engine.export(plan, settings)


@pytest.mark.parametrize(
    ("name", "settings", "wanted"),
    [
        ("verl", {f"{ACTOR}.ppo_max_token_len_per_gpu": 9000}, {"token_budget": 9000}),
        ("verl", {f"{ACTOR}.use_dynamic_bsz": False}, {"token_budget": 0}),
        ("verl", {"actor_rollout_ref.model.use_remove_padding": False}, {"packing": False}),
        ("verl", {"trainer.v1.trainer_mode": "colocate_async"}, {"partial_rollout": True}),
        ("slime", {"max_tokens_per_gpu": 9216}, {"token_budget": 9216}),
        ("areal", {"actor.backend": "fsdp:d2", "ref.mb_spec.max_tokens_per_mb": 9}, {}),
        ("nemo-rl", {"policy.max_total_sequence_length": 4096}, {"seq_len": 4096}),
    ],
)
def test_a_recipes_setting_is_planned_for(name, settings, wanted):
    actor = planned_with(name, settings)[0].flow.call("actor_train")
    assert {key: getattr(actor, key) for key in wanted} == wanted


def test_a_recipes_batch_survives_a_change_to_the_async_regime():
    settings = {"data.train_batch_size": 64, f"{ACTOR}.ppo_mini_batch_size": 16}
    plan, export = planned_with("verl", settings, regime="async")
    assert plan.flow.prompts == 64 and assignments(export.args)["data.train_batch_size"] == 0


@pytest.mark.parametrize("name", RL)
def test_a_plan_has_a_token_budget_unless_a_micro_batch_is_pinned(name):
    for pins in ({}, {"actor_train": Pin(micro_batch=2)}):
        plan, _ = planned_with(name, {}, pins=pins)
        assert bool(plan.flow.call("actor_train").token_budget) != bool(pins)
        assert "reward_score" not in plan.calls


def facts_of(name, command, model=SMALL):
    """Return what a user's whole command says, with each call's pin under its first word."""
    engine, words = find_engine(name), command.replace("~", "actor_rollout_ref").split()
    gpus, each = engine.total_gpus(engine.parse(words, {}))
    read = engine.read(words, {}, job(model, engine.flows[0], gpus, per_node=each))
    flow = build_flow(read)
    facts = {"gpus": gpus, "flow": flow.name, "prompts": flow.prompts, "without": set(read.without)}
    facts |= vars(next(call for call in flow.calls if call.kind == "train"))
    for call in flow.calls:
        pin = read.pin(call)
        facts[call.name] = f"{pin.first_gpu}: {pin.layout_on(pin.gpus)}"
        if call.kind == "generate":
            facts |= {k: getattr(call, k) for k in ("cuda_graphs", "oversample", "rollout_dtype")}
    return facts | {"regime": flow.regime}


GRPO = "algorithm.adv_estimator=grpo ~.rollout.n=4 ~.rollout.name=vllm"
SLIME = "--rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 4096"


@pytest.mark.parametrize(
    ("name", "command", "wanted"),
    [
        (
            "verl",  # As in early 2025: a micro-batch over all GPUs, and KL without a switch.
            "~.actor.ppo_micro_batch_size=32 algorithm.kl_ctrl.kl_coef=0.1",
            {"flow": "ppo", "without": {"reward"}, "actor_train": "0: dp8 tp1 pp1 zero3 mb4"}
            | {"packing": False, "cuda_graphs": False, "frozen_dtype": "fp32"},
        ),
        (
            "verl",
            f"--config-name=ppo_megatron_trainer {GRPO} ~.actor.use_dynamic_bsz=true "
            "~.actor.ppo_micro_batch_size_per_gpu=3 reward_model.enable=true",
            {"actor_train": "0: dp8 tp1 pp1 zero1 mb1", "token_budget": 16384}
            | {"without": {"reference"}, "actor_generate": "0: dp4 tp2 pp1 mb256 memory50%"},
        ),
        (
            "verl",
            f"{GRPO} data.train_batch_size=100 ~.actor.ppo_mini_batch_size=64 "
            "data.gen_batch_size=300 algorithm.filter_groups.enable=true",
            {"prompts": 100, "minibatches": 2, "oversample": 3},
        ),
        (
            "verl",
            f"-m verl.experimental.fully_async_policy.fully_async_main {GRPO} "
            "data.train_batch_size=0 ~.actor.ppo_mini_batch_size=32 rollout.n_gpus_per_node=4 "
            "trainer.n_gpus_per_node=4 async_training.require_batches=2",
            {"regime": "async", "prompts": 256, "minibatches": 8, "staleness": 0.1, "gpus": 8}
            | {"recompute_logprobs": False, "actor_generate": "4: dp2 tp2 pp1 mb64 memory50%"},
        ),
        (
            "slime",
            f"train_async.py {SLIME} --global-batch-size 64 --rollout-num-gpus 4 --seq-length 99",
            {"regime": "one-step-off", "minibatches": 4, "gpus": 12, "dtype": "bf16"}
            | {"actor_generate": "8: dp4 tp1 pp1 mb512", "recompute_logprobs": True},
        ),
        (
            "slime",
            f"train.py {SLIME} --colocate --actor-num-gpus-per-node 6 --use-dynamic-batch-size "
            "--max-tokens-per-gpu 9216 --hf-checkpoint /models/Qwen3-1.7B-FP8",
            {"actor_train": "0: dp6 tp1 pp1 zero1 mb1", "rollout_dtype": "fp8"},
        ),
        (
            "slime",
            f"train.py {SLIME} --colocate --train-backend fsdp --lora-rank 8 --use-kl-loss",
            {"actor_train": "0: dp8 tp1 pp1 zero3 mb1", "lora_rank": 8, "offload_trainer": True},
        ),
        (
            "areal",
            "allocation_mode=sglang.d2p1t2+d2p2t1 train_dataset.batch_size=64 actor.kl_ctl=0 "
            "rollout.max_head_offpolicyness=4 actor.mb_spec.max_tokens_per_mb=32768",
            {"gpus": 8, "staleness": 4, "minibatches": 4, "actor_train": "0: dp2 tp1 pp2 zero1 mb1"}
            | {"actor_generate": "4: dp2 tp2 pp1 mb4096 memory90%", "token_budget": 32768},
        ),
        (
            "nemo-rl",
            "examples/run_grpo.py cluster.gpus_per_node=8 policy.max_total_sequence_length=8192 "
            "policy.generation.colocated.enabled=false "
            "policy.generation.colocated.resources.gpus_per_node=2 "
            "policy.dtensor_cfg.tensor_parallel_size=3",
            {"regime": "split", "actor_train": "0: dp2 tp3 pp1 zero3 mb1", "response_len": 7168}
            | {"token_budget": 32768, "without": {"reward"}},
        ),
    ],
)
def test_a_users_command_reads_as_the_engine_would_run_it(name, command, wanted):
    facts = facts_of(name, command)
    assert {key: facts[key] for key in wanted} == wanted


def test_a_batch_that_verl_refuses_is_refused():
    with pytest.raises(SettingError, match="prompts x minibatches = global_batch"):
        facts_of("verl", f"{GRPO} data.train_batch_size=64")


def test_settings_that_matter_and_are_not_priced_are_named():
    settings = {f"{ACTOR}.ppo_epochs": 2, "critic.ppo_epochs": 1, f"{ACTOR}.optim.lr": 1e-6}
    settings |= {f"{ROLLOUT}.multi_turn.enable": False, f"{ACTOR}.use_dynamic_bsz": True}
    settings |= {f"{ROLLOUT}.log_prob_max_token_len_per_gpu": 60000}
    assert set(find_engine("verl").unpriced(settings)) == {
        f"{ACTOR}.ppo_epochs",
        f"{ROLLOUT}.log_prob_max_token_len_per_gpu",
    }

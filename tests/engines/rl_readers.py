"""Each RL engine's reading of an export, and its constraints, restated apart from the tables."""

import json
import re
from math import prod

from engines.readers import assignments, flags, megatron_trainer


def _section(values, prefix):
    return {
        k.removeprefix(f"{prefix}."): v for k, v in values.items() if k.startswith(f"{prefix}.")
    }


def _verl_trainer(s, gpus):
    if s.get("strategy") == "fsdp2":
        tp, pp, cp, ep = 1, 1, s["ulysses_sequence_parallel_size"], 1
    else:
        tp, pp, ep = (
            s[f"megatron.{k}_model_parallel_size"] for k in ("tensor", "pipeline", "expert")
        )
        cp = s["megatron.context_parallel_size"]
    assert gpus % (tp * pp * cp) == gpus % (ep * pp) == 0
    return {"dp": gpus // (tp * pp * cp), "tp": tp, "pp": pp, "cp": cp, "ep": ep, "first_gpu": 0}


def _verl_server(s, pool, gpus, first_gpu):
    own = pool.get("nnodes", 0) * pool.get("n_gpus_per_node", 0)
    tp, ep = s["tensor_model_parallel_size"], s["expert_parallel_size"]
    assert ep in (1, tp * s["data_parallel_size"]) and 0 < s["gpu_memory_utilization"] < 1
    assert (own or gpus) % (tp * s["data_parallel_size"]) == 0
    return {
        "dp": (own or gpus) // tp,
        "tp": tp,
        "pp": 1,
        "ep": ep,
        "first_gpu": own and first_gpu,
    }, own


def verl(export, *_):
    a = assignments(export.args)
    gpus = a["trainer.nnodes"] * a["trainer.n_gpus_per_node"]
    samples, remax = a["actor_rollout_ref.rollout.n"], a["algorithm.adv_estimator"] == "remax"
    prompts, calls = a["data.train_batch_size"], {}
    if syncs := a.get("async_training.trigger_parameter_sync_step"):
        assert prompts == 0
        prompts = syncs * a["actor_rollout_ref.actor.ppo_mini_batch_size"]
    batch = prompts * samples
    for model, prefix in (("actor", "actor_rollout_ref.actor"), ("critic", "critic")):
        if model == "actor" or a["critic.enable"]:
            s = _section(a, prefix)
            assert (s.get("strategy") == "fsdp2") == (a["model_engine"] == "dp")
            calls[f"{model}_train"] = facts = _verl_trainer(s, gpus) | {
                "batch": batch,
                "step_batch": s["ppo_mini_batch_size"] * samples,
                "micro_batch": 1 if s["use_dynamic_bsz"] else s["ppo_micro_batch_size_per_gpu"],
                "token_budget": s["ppo_max_token_len_per_gpu"] if s["use_dynamic_bsz"] else 0,
                "zero": int(s.get("megatron.use_distributed_optimizer", 3)),
            }
            assert batch % (gpus if facts["zero"] == 3 else facts["dp"] * facts["micro_batch"]) == 0
    if a["critic.enable"]:
        calls["critic_score"] = _verl_trainer(_section(a, "critic"), gpus)
    if a.get("actor_rollout_ref.actor.use_kl_loss") or a.get("algorithm.use_kl_in_reward"):
        calls["reference_score"] = _verl_trainer(_section(a, "actor_rollout_ref.ref"), gpus)
    server, apart = _verl_server(
        _section(a, "actor_rollout_ref.rollout"), _section(a, "rollout"), gpus, gpus
    )
    assert bool(apart) != a.get("actor_rollout_ref.hybrid_engine", True)
    calls |= dict.fromkeys(
        ("sample_generate", "greedy_generate") if remax else ["actor_generate"], server
    )
    if a["reward.reward_model.enable"]:
        reward = _section(a, "reward.reward_model")
        server, own = _verl_server(_section(reward, "rollout"), reward, gpus, gpus + apart)
        assert bool(own) == a["reward.reward_model.enable_resource_pool"] and (own or not apart)
        calls |= dict.fromkeys(
            ("sample_score", "greedy_score") if remax else ["reward_score"], server
        )
    return calls


def _degrees(facts):
    return {key: facts[key] for key in ("dp", "tp", "pp", "cp", "ep", "first_gpu")}


def slime(export, total, _):
    f = flags(export.args)
    gpus, served = f["actor-num-nodes"] * f["actor-num-gpus-per-node"], f["rollout-num-gpus"]
    batch = f["rollout-batch-size"] * f["n-samples-per-prompt"]
    pp, each = f.get("sglang-pp-size", 1), f["rollout-num-gpus-per-engine"]
    replicas = f.get("sglang-dp-size", 1)
    assert batch == f["global-batch-size"] * f["num-steps-per-rollout"]
    assert total == (max(gpus, served) if "colocate" in f else gpus + served)
    assert served % each == each % pp == 0 and (replicas > 1) == ("sglang-enable-dp-attention" in f)
    assert ("use-dynamic-batch-size" in f) == ("max-tokens-per-gpu" in f)
    own = {
        "micro-batch-size": 1,
        "use-distributed-optimizer": True,
        "fp16" if "fp16" in f else "bf16": True,
    }
    actor = megatron_trainer(own | f, gpus) | {"first_gpu": 0, "batch": batch}
    actor["token_budget"] = f.get("max-tokens-per-gpu", 0)
    running = min(f["sglang-max-running-requests"], f["sglang-server-concurrency"])
    tp = each // (pp * replicas)
    calls = {
        "actor_train": actor,
        "actor_generate": {
            **{"dp": served // (tp * pp), "tp": tp, "pp": pp, "ep": f.get("sglang-ep-size", 1)},
            "first_gpu": 0 if "colocate" in f else gpus,
            "micro_batch": running / replicas,
            "seq_len": f["rollout-max-prompt-len"] + f["rollout-max-response-len"],
        },
    }
    if "use-kl-loss" in f:
        calls["reference_score"] = _degrees(actor)
    if f["advantage-estimator"] == "ppo":
        calls |= {"critic_score": _degrees(actor), "critic_train": dict(actor)}
        if "megatron-config-path" in f:
            overrides = json.loads(export.files["critic.yaml"])["megatron"][0]["overrides"]
            calls["critic_train"]["recompute"] = overrides["recompute_granularity"] or "none"
    return calls


def _areal_backend(text):
    attention, _, ffn = text.partition(":")[2].partition("|")
    size, experts = (
        {letter: int(n) for letter, n in re.findall(r"([dtpce])(\d+)", part)}
        for part in (attention, ffn)
    )
    gpus = prod(size.values())
    assert not experts or (prod(experts.values()) == gpus and experts["p"] == size["p"])
    assert not experts or experts["t"] == max(1, size["t"] / experts["e"])
    assert not text.startswith("fsdp") or (size["p"] == 1 and not experts)
    degrees = {"dp": size["d"], "tp": size["t"], "pp": size["p"], "cp": size.get("c", 1)}
    return degrees | {"ep": experts.get("e", 1), "first_gpu": 0}, gpus


def areal(export, total, _):
    a = assignments(export.args)
    assert a["allocation_mode"] == f"{a['rollout.backend']}+{a['actor.backend']}"
    (server, served), (_, gpus) = (_areal_backend(a[f"{k}.backend"]) for k in ("rollout", "actor"))
    assert gpus + served == total <= a["cluster.n_nodes"] * a["cluster.n_gpus_per_node"]
    replicas = a["sglang.dp_size"]
    server |= {"dp": server["dp"] * replicas, "tp": server["tp"] / replicas}
    calls = {"actor_generate": server | {"ep": a["sglang.ep_size"], "first_gpu": gpus}}
    batch = a["train_dataset.batch_size"] * a["gconfig.n_samples"]
    seq_len = a["train_dataset.max_length"] + a["gconfig.max_new_tokens"]
    for model, name in (
        ("actor", "actor_train"),
        ("critic", "critic_train"),
        ("ref", "reference_score"),
    ):
        if s := _section(a, model):
            calls[name] = facts = _areal_backend(s["backend"])[0]
            assert a["train_dataset.batch_size"] % facts["dp"] == 0
            tokens = s["mb_spec.max_tokens_per_mb"]
            assert tokens >= seq_len
            if "mb_spec.n_mbs" in s:
                facts["micro_batch"] = tokens / seq_len
            else:
                facts["token_budget"] = tokens / facts["cp"]
            if model != "ref":
                facts["step_batch"] = batch / s["ppo_n_minibatches"]
                facts["zero"] = int(s.get("megatron.ddp.use_distributed_optimizer", 3))
                kind = s.get("megatron.recompute_granularity", "full")
                facts["recompute"] = kind if s["gradient_checkpointing"] else "none"
    return calls | (
        {"critic_score": _degrees(calls["critic_train"])} if "critic_train" in calls else {}
    )


def _nemo_trainer(s, gpus):
    assert s["dtensor_cfg.enabled"] != s["megatron_cfg.enabled"]
    assert not (s["sequence_packing.enabled"] and s["dynamic_batching.enabled"])
    if s["dtensor_cfg.enabled"]:
        own, pp, ep, zero = _section(s, "dtensor_cfg"), 1, 1, 3
        tp, cp = own["tensor_parallel_size"], own["context_parallel_size"]
        assert cp == 1 or not (s["sequence_packing.enabled"] or own["sequence_parallel"])
    else:
        own = _section(s, "megatron_cfg")
        tp, pp, ep = (own[f"{k}_model_parallel_size"] for k in ("tensor", "pipeline", "expert"))
        cp, zero = own["context_parallel_size"], int(own["optimizer.use_distributed_optimizer"])
        assert cp == 1 or s["sequence_packing.enabled"]
    assert gpus % (tp * pp * cp) == 0
    assert s["make_sequence_length_divisible_by"] % (tp * (2 * cp if cp > 1 else 1)) == 0
    checkpoints = own["activation_checkpointing"]
    return {
        **{"dp": gpus // (tp * pp * cp), "tp": tp, "pp": pp, "cp": cp, "ep": ep, "first_gpu": 0},
        "zero": zero,
        "recompute": own.get("recompute_granularity", "full") if checkpoints else "none",
        "micro_batch": s["train_micro_batch_size"],
        "step_batch": s["train_global_batch_size"],
        "token_budget": s.get("sequence_packing.train_mb_tokens", 0) / cp,
    }


def nemo_rl(export, total, _):
    assert export.args[0] == "--config"
    return nemo_rl_calls(assignments(export.args[2:]), total)


def nemo_rl_calls(a, total):
    """Return the calls in NeMo RL's settings, given by their dotted names."""
    algorithm = "ppo" if "ppo.num_prompts_per_step" in a else "grpo"
    generation, nodes = _section(a, "policy.generation"), a["cluster.num_nodes"]
    assert total == nodes * a["cluster.gpus_per_node"]
    apart = 0
    if not generation["colocated.enabled"]:
        each = generation["colocated.resources.gpus_per_node"]
        assert algorithm == "grpo" and (nodes == 1 or each == a["cluster.gpus_per_node"])
        apart = each * generation["colocated.resources.num_nodes"]
    vllm, gpus = _section(generation, "vllm_cfg"), total - apart
    tp, pp, ep = (vllm[f"{k}_parallel_size"] for k in ("tensor", "pipeline", "expert"))
    asynchronous = a.get("grpo.async_grpo.enabled")
    assert not asynchronous or (apart and vllm["async_engine"])
    assert (pp == 1 or vllm["async_engine"]) and (ep <= tp or not vllm["async_engine"])
    if asynchronous or vllm.get("precision") == "fp8":
        assert a["loss_fn.use_importance_sampling_correction"]
    actor = _nemo_trainer(_section(a, "policy"), gpus)
    assert actor["tp"] < 4 or a["policy.logprob_batch_size"] == actor["micro_batch"]
    if vllm.get("kv_cache_dtype") == "fp8":
        assert vllm["precision"] == "fp8" and not vllm["async_engine"]
        assert actor["zero"] < 3 and actor["pp"] == 1
    batch = prod(a[f"{algorithm}.num_{k}"] for k in ("prompts_per_step", "generations_per_prompt"))
    assert not a["loss_fn.force_on_policy_ratio"] or batch == actor["step_batch"]
    calls = {
        "actor_train": actor | {"batch": batch},
        "actor_generate": {
            **{"dp": (apart or gpus) / (tp * pp), "tp": tp, "pp": pp, "ep": ep},
            "first_gpu": apart and gpus,
            "micro_batch": generation["vllm_kwargs.max_num_seqs"],
            "seq_len": a["data.max_input_seq_length"] + generation["max_new_tokens"],
        },
    }
    if a["loss_fn.reference_policy_kl_penalty"]:
        calls["reference_score"] = _degrees(actor)
    if algorithm == "ppo":
        critic = _nemo_trainer(_section(a, "value"), gpus)
        assert critic["zero"] < 3 or (critic["cp"] == 1 and not critic["token_budget"])
        calls |= {"critic_train": critic, "critic_score": _degrees(critic)}
    return calls

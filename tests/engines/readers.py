"""Each engine's reading of an export, with its constraints, restated apart from the exporters.

A reader returns what it understood of each call, in the terms of `cases.meaning`.
"""

import json
import re
from math import prod

from ruamel.yaml import YAML


def _value(text):
    try:
        return json.loads(text)
    except ValueError:
        return text.strip("'")


def flags(args):
    found = {}
    for word, after in zip(args, [*args[1:], "--"], strict=True):
        if word.startswith("--"):
            assert word[2:] not in found
            found[word[2:]] = True if after.startswith("--") else _value(after)
    return found


def assignments(args):
    pairs = [word.lstrip("+").split("=", 1) for word in args]
    assert len(dict(pairs)) == len(pairs)
    return {name: _value(value) for name, value in pairs}


def pipeline_chunks(layout):
    for repeated in (r"\(([^)]+)\)\*(\d+)", r"(.)\*(\d+)"):
        layout = re.sub(repeated, lambda found: found[1] * int(found[2]), layout)
    return layout.split("|")


def megatron_trainer(f, gpus):
    tp, pp = f["tensor-model-parallel-size"], f["pipeline-model-parallel-size"]
    cp, ep = f["context-parallel-size"], f["expert-model-parallel-size"]
    vpp, layers = f.get("num-virtual-stages-per-pipeline-rank", 1), f["num-layers"]
    dp, rest = divmod(gpus, tp * pp * cp)
    groups = f.get("num-query-groups", f["num-attention-heads"])
    passes, odd = divmod(f["global-batch-size"], f["micro-batch-size"] * dp)
    assert rest == odd == f["num-attention-heads"] % tp == 0
    assert groups % tp == 0 or tp % groups == 0
    assert gpus % (f.get("expert-tensor-parallel-size", tp) * ep * pp) == 0
    assert f.get("num-experts", 1) % ep == 0
    etp = f.get("expert-tensor-parallel-size", tp)
    assert etp == max(1, tp / ep) and f.get("moe-ffn-hidden-size", 0) % etp == 0
    assert cp == 1 or f["seq-length"] % (2 * cp) == 0
    assert f.get("sequence-parallel", False) == (tp > 1)
    if text := f.get("pipeline-model-parallel-layout"):
        chunks = pipeline_chunks(text)
        assert vpp == 1 and not any(name.startswith("decoder-") for name in f)
        vpp, odd = divmod(len(chunks), pp)
        assert odd == 0 and "".join(chunks) == f"E{'t' * layers}L" and all(chunks)
        assert max("".join(chunks[r::pp]).count("t") for r in range(pp)) == -(-layers // pp)
    else:
        assert vpp == 1 or layers % (pp * vpp) == 0
    assert vpp == 1 or (pp > 1 and passes % pp == 0)
    if layers % pp and not text:
        ends = [f[f"decoder-{end}-pipeline-num-layers"] for end in ("first", "last")]
        stages = ends + [(layers - sum(ends)) // max(pp - 2, 1)] * (pp - 2)
        assert sum(stages) == layers and min(stages) > 0 and max(stages) == -(-layers // pp)
    assert ("recompute-method" in f) == (f.get("recompute-granularity") == "full")
    return {
        **{"dp": dp, "tp": tp, "pp": pp, "vpp": vpp, "cp": cp, "ep": ep},
        "zero": 3 if "use-megatron-fsdp" in f else int("use-distributed-optimizer" in f),
        "micro_batch": f["micro-batch-size"],
        "recompute": f.get("recompute-granularity", "none"),
        "step_batch": f["global-batch-size"],
        "seq_len": f["seq-length"],
        "offload": "optimizer-cpu-offload" in f,
        "dtype": "fp8"
        if "fp8-format" in f
        else next((d for d in ("bf16", "fp16") if d in f), "fp32"),
    }


def megatron(export, gpus, _):
    one_connection = export.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    concurrent = {"--use-megatron-fsdp", "--overlap-moe-expert-parallel-comm"} & set(export.args)
    assert one_connection != bool(concurrent)
    return {"train": megatron_trainer(flags(export.args), gpus)}


def megatron_bridge(export, gpus, _):
    f = {}
    for word in export.args:
        name, _, text = word.lstrip("+-").partition("=")
        f[name] = json.loads(text) if re.fullmatch(r"\d+|true|false|null", text) else text
    tp, pp, ep = (f[f"model.{k}_model_parallel_size"] for k in ("tensor", "pipeline", "expert"))
    cp, micro_batch = f["model.context_parallel_size"], f["train.micro_batch_size"]
    dp, rest = divmod(gpus, tp * pp * cp)
    assert rest == f["train.global_batch_size"] % dp == 0 and micro_batch == 1
    assert gpus % (f.get("model.expert_tensor_parallel_size", tp) * ep * pp) == 0
    assert f["optimizer.use_distributed_optimizer"] == f["ddp.use_distributed_optimizer"]
    assert f["ddp.use_distributed_optimizer"] or not f["ddp.overlap_param_gather"]
    assert (f["mode"] == "lora") == ("peft.dim" in f)
    facts = {
        **{"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep, "micro_batch": micro_batch},
        "vpp": f["model.virtual_pipeline_model_parallel_size"] or 1,
        "zero": int(f["ddp.use_distributed_optimizer"]),
        "recompute": f["model.recompute_granularity"] or "none",
        "step_batch": f["train.global_batch_size"],
        "seq_len": f["dataset.seq_length"],
    }
    return {"train": facts}


def deepspeed(export, gpus, _):
    config = json.loads(export.files["deepspeed.json"])
    zero, micro_batch = config["zero_optimization"], config["train_micro_batch_size_per_gpu"]
    offload = zero["offload_optimizer"]["device"] == "cpu"
    assert config["train_batch_size"] == micro_batch * config["gradient_accumulation_steps"] * gpus
    assert zero["stage"] or not offload
    facts = {
        **{"dp": gpus, "tp": 1, "pp": 1, "vpp": 1, "cp": 1, "ep": 1},
        "zero": zero["stage"],
        "micro_batch": micro_batch,
        "recompute": "full" if "gradient_checkpointing" in " ".join(export.notes) else "none",
        "step_batch": config["train_batch_size"],
        "offload": offload,
        "dtype": next((d for d in ("bf16", "fp16") if config[d]["enabled"]), "fp32"),
    }
    return {"train": facts}


def torchtitan(export, gpus, _):
    *args, subcommand = export.args
    f = {name.partition(".")[2]: value for name, value in flags(args).items()}
    replicate, shard = f["data_parallel_replicate_degree"], f["data_parallel_shard_degree"]
    tp, pp, cp, ep = (
        f[f"{k}_parallel_degree"] for k in ("tensor", "pipeline", "context", "expert")
    )
    dp = replicate * shard
    micro_batch = f.get("pipeline_parallel_microbatch_size", f["local_batch_size"])
    assert dp * tp * pp * cp == gpus
    assert (shard * cp * tp) % ep == f["seq_len"] % (tp * (2 * cp if cp > 1 else 1)) == 0
    assert f["global_batch_size"] % (f["local_batch_size"] * dp) == 0
    assert f["local_batch_size"] % micro_batch == 0 and f["local_batch_size"] // micro_batch >= pp
    assert "disable_cuda_graphs" in f or pp == ep == 1
    facts = {
        **{"dp": dp, "tp": tp, "pp": pp, "cp": cp, "ep": ep},
        "micro_batch": micro_batch,
        "recompute": subcommand.removeprefix("activation-checkpoint:"),
        "step_batch": f["global_batch_size"],
        "seq_len": f["seq_len"],
        "offload": "enable_cpu_offload" in f,
    }
    if dp > 1:
        facts["zero"] = 0 if shard == 1 else 3 if f["fsdp_reshard_after_forward"] == "always" else 2
    return {"train": facts}


def maxtext(export, gpus, per_node):
    a = assignments(export.args)
    axes = ("data", "fsdp", "tensor", "context", "pipeline", "expert")
    size = {axis: a[f"ici_{axis}_parallelism"] * a[f"dcn_{axis}_parallelism"] for axis in axes}
    assert prod(a[f"ici_{axis}_parallelism"] for axis in axes) == min(gpus, per_node)
    assert prod(size.values()) == gpus
    dp, pp = size["data"] * size["fsdp"] * size["expert"], size["pipeline"]
    at_once, passes = int(a["per_device_batch_size"] * gpus), a.get("num_pipeline_microbatches", 1)
    vpp = a.get("num_pipeline_repeats", 1)
    assert passes % pp == a["base_num_kv_heads"] % size["tensor"] == 0
    assert pp == 1 or pp * vpp * a["num_layers_per_pipeline_stage"] == a["base_num_decoder_layers"]
    assert size["fsdp"] == 1 or not a["shard_optimizer_over_data"]
    facts = {
        **{"dp": dp, "tp": size["tensor"], "pp": pp, "vpp": vpp},
        **{"cp": size["context"], "ep": size["expert"]},
        "micro_batch": at_once / (dp * passes),
        "recompute": a["remat_policy"].replace("minimal_with_context", "selective"),
        "step_batch": at_once * a["gradient_accumulation_steps"],
        "seq_len": a["max_target_length"],
        "offload": a["optimizer_memory_host_offload"],
    }
    if dp > size["expert"]:
        facts["zero"] = 3 if size["fsdp"] > 1 else int(a["shard_optimizer_over_data"])
    return {"train": facts}


def mindspeed(export, gpus, _):
    config = YAML(typ="safe").load(export.files["mindspeed.yaml"])
    parallel, training = config["parallel"], config["training"]
    cp = parallel["ulysses_parallel_size"] * parallel["ring_attention_size"]
    ep, dp = parallel["expert_parallel_size"], parallel["data_parallel_size"]
    assert parallel["tensor_parallel_size"] == 1 and dp * cp == gpus
    assert parallel["fully_shard_parallel_size"] == gpus
    assert ep * parallel["expert_fully_shard_parallel_size"] == gpus
    assert ep == 1 or parallel["ep_plan"]["apply_modules"]
    facts = {
        **{"dp": dp, "tp": 1, "pp": 1, "vpp": 1, "cp": cp, "ep": ep},
        "zero": 3 if parallel["fsdp_plan"]["reshard_after_forward"] else 2,
        "micro_batch": training["micro_batch_size"],
        "recompute": "full" if config["features"]["recompute"] else "none",
        "step_batch": training["micro_batch_size"] * training["gradient_accumulation_steps"] * dp,
        "seq_len": config["data"]["dataset_param"]["basic_parameters"]["cutoff_len"],
        "offload": parallel["fsdp_plan"]["cpu_offload"],
        "lora_rank": training["lora"]["enable"] and training["lora"]["rank"],
        "dtype": parallel["fsdp_plan"]["param_dtype"],
    }
    return {"train": facts}


_OUR_NAMES = {
    "trainDefault": "train",
    "actor_gen": "actor_generate",
    "rew_inf": "reward_score",
    "ref_inf": "reference_score",
    "critic_inf": "critic_score",
}


def realhf(export, *_):
    calls = {}
    for row in json.loads(export.files["allocations.json"]):
        mesh, parallel = row["device_mesh"], row["parallel"]
        tp, pp, dp = (parallel[f"{k}_parallel_size"] for k in ("model", "pipeline", "data"))
        each, gpus = mesh["n_gpus_per_node"], dp * tp * pp
        mapping = "".join(str(bit) for node in mesh["mapping"] for bit in node)
        assert len(mapping) == mesh["n_nodes"] * each and mapping.strip("0") == "1" * gpus
        first = mapping.index("1")
        node, _, within = mesh["name"].partition(":")
        numbers = [int(n) for n in re.findall(r"\d+", node)]
        assert (numbers[0], numbers[-1]) == (first // each + 1, (first + gpus - 1) // each + 1)
        assert within == ",".join(
            str((first + n) % each) for n in range(gpus if gpus < each else 0)
        )
        name = _OUR_NAMES.get(row["rpc"], row["rpc"])
        assert parallel["use_sequence_parallel"] == (tp > 1 and name.endswith("train"))
        calls[name] = {"dp": dp, "tp": tp, "pp": pp, "vpp": 1, "cp": 1, "ep": 1, "first_gpu": first}
    return calls

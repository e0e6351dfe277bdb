"""Build AReaL's own `PPOConfig` from each case, and parse its backends with its own grammar."""

import sys
import tempfile
from pathlib import Path

from answering import answer
from stand_ins import stand_in_for

sys.path.append(f"{sys.prefix}/rl")
stand_in_for("areal.infra", "areal.utils.logging", "numba", "uvloop")

from areal.api.alloc_mode import ModelAllocation  # noqa: E402
from areal.api.cli_args import PPOConfig, parse_cli_args, to_structured_cfg  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

LEAST = """
experiment_name: e
trial_name: t
train_dataset: {path: data, type: rl}
actor: {experiment_name: e, trial_name: t, path: model}
"""
LEAST += "".join(
    f"{section}: {{experiment_name: e, trial_name: t, fileroot: runs}}\n"
    for section in ("saver", "recover", "evaluator", "stats_logger")
)


def degrees(section, first_gpu=0):
    x = ModelAllocation.from_str(section.backend).parallel
    sizes = {"dp": x.dp_size, "tp": x.tp_size, "pp": x.pp_size, "cp": x.cp_size, "ep": x.ep_size}
    return sizes | {"first_gpu": first_gpu}, x.world_size


def trained(section, batch):
    facts, _ = degrees(section)
    fsdp = section.backend.startswith("fsdp")
    kind = "full" if fsdp else section.megatron.recompute_granularity
    return facts | {
        "zero": 3 if fsdp else int(section.megatron.ddp.use_distributed_optimizer),
        "recompute": kind if section.gradient_checkpointing else "none",
        "step_batch": batch / section.ppo_n_minibatches,
        "lora_rank": section.lora_rank if section.use_lora else 0,
    }


def understand(case):
    given, _ = parse_cli_args(["--config", str(YAML), *case["args"]])
    config = OmegaConf.to_object(to_structured_cfg(given, config_cls=PPOConfig))
    batch = config.train_dataset.batch_size * config.gconfig.n_samples
    gpus, sglang = degrees(config.actor)[1], config.sglang
    server, served = degrees(config.rollout, gpus)
    assert gpus + served == case["gpus"]
    server |= {"dp": server["dp"] * sglang.dp_size, "tp": server["tp"] / sglang.dp_size}
    server |= {"ep": sglang.ep_size, "micro_batch": sglang.max_running_requests / sglang.dp_size}
    server["memory_percent"] = round(100 * sglang.mem_fraction_static)
    calls = {"actor_generate": server, "actor_train": trained(config.actor, batch)}
    if config.ref and config.actor.kl_ctl > 0:
        calls["reference_score"] = degrees(config.ref)[0]
    if config.critic:
        calls["critic_train"] = trained(config.critic, batch)
        calls["critic_score"] = degrees(config.critic)[0]
    sections = filter(None, (config.actor, config.ref, config.critic))
    assert config.enable_offload or not any(section.offload for section in sections)
    return calls


with tempfile.TemporaryDirectory() as folder:
    YAML = Path(folder, "least.yaml")
    YAML.write_text(LEAST)
    answer(understand)

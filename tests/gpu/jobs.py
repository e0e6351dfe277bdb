"""The recipes that `make check-gpu` runs, for the number of GPUs that the machine has."""

from dataclasses import dataclass
from pathlib import Path

TASK = Path(__file__).with_name("task.py")
STEPS = 5


@dataclass(frozen=True)
class Sizes:
    model: str | dict
    small_model: dict
    """For what writes its weights to disk."""
    seq_len: int
    prompts: int


_TOY = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "ffn": 96, "vocab": 256}
_SMALL = {"layers": 4, "hidden": 512, "heads": 8, "kv_heads": 4, "ffn": 1536, "vocab": 8192}
REAL, TOY = Sizes("llama-3.2-1b", _SMALL, 2048, 16), Sizes(_TOY, _TOY, 16, 2)


def train(sizes, gpus=1, plan=None, **layout):
    """All of these see the same batches, so that their losses can be compared."""
    role = {"engine": "train", "gpus": gpus, "settings": {"steps": STEPS, "lr": 1e-5}}
    layout = {"tp": 1, "zero": 0, "micro_batch": 1, "recompute": "none"} | layout
    return {
        "model": sizes.model,
        "batch": {"global_batch": 8, "seq_len": sizes.seq_len},
        "plan": plan or {},
        "roles": {"main": role | {"layout": layout}},
    }


def rl(sizes, flow, gpus, plan=None, **settings):
    prompt_len, samples = sizes.seq_len // 4, 4
    lengths = {"prompt_len": prompt_len, "response_len": max(4, sizes.seq_len // 64)}
    settings |= {"prompts": f"{TASK}:prompts", "steps": STEPS - 2, "ignore_eos": True}
    settings |= {"kl": 0.01, "save": False, "lr": 1e-5}
    settings |= {"reward": f"{TASK}:reward"} if flow == "grpo" else {}
    return {
        "model": sizes.model,
        "flow": flow,
        "batch": {"global_batch": sizes.prompts, "samples_per_prompt": samples, **lengths},
        "plan": plan or {},
        "env": {"PROMPT_LEN": str(prompt_len)},
        "roles": {"main": {"engine": "rl", "gpus": gpus, "settings": settings}},
    }


def layouts(sizes, gpus):
    """Return a dozen recipes by name. With several GPUs, most of them use several."""
    lora, offload = {"lora_rank": 16}, {"offload_optimizer": True}
    recipes = {
        "train": train(sizes),
        "train, recompute": train(sizes, micro_batch=8, recompute="full"),
        "train, fp32": train(sizes, plan={"dtype": "fp32"}, recompute="full"),
    }
    if gpus == 1:
        recipes |= {
            "train, micro-batch 2": train(sizes, micro_batch=2),
            "train, micro-batch 4": train(sizes, micro_batch=4),
            "train, offload": train(sizes, plan=offload, micro_batch=4),
            "train, LoRA": train(sizes, plan=lora, micro_batch=4),
            "train, LoRA, recompute": train(sizes, plan=lora, micro_batch=8, recompute="full"),
        }
    else:
        recipes |= {
            "train, replicas": train(sizes, gpus),
            "train, ZeRO 2": train(sizes, gpus, zero=2),
            "train, tp": train(sizes, gpus, tp=2, zero=3 if gpus > 2 else 0, micro_batch=2),
            "train, ZeRO 3, offload": train(sizes, gpus, offload, zero=3),
            "train, ZeRO 3, LoRA": train(sizes, gpus, lora, zero=3),
        }
    # Where it can, generation takes another layout than training, so that weights cross devices.
    moved = {"actor_generate": {"gpus": gpus, "tp": 2}, "actor_train": {"gpus": gpus, "tp": 1}}
    pins = {"pins": moved} if gpus > 1 else {}
    return recipes | {
        "grpo": rl(sizes, "grpo", gpus, pins),
        "grpo, LoRA": rl(sizes, "grpo", gpus, lora),
        "ppo": rl(sizes, "ppo", gpus),
        "ppo, offload": rl(sizes, "ppo", gpus, pins | {"offload": True}),
    }


def resumable(sizes, gpus, steps):
    recipe = train(sizes, gpus, zero=3 if gpus > 1 else 0) | {"model": sizes.small_model}
    recipe["roles"]["main"]["settings"] = {"steps": steps, "save": True}
    return recipe


def evolve(sizes):
    task = str(Path(__file__).parents[2] / "examples" / "matmul")
    settings = {"task": task, "steps": 2, "islands": 2, "groups": 1, "advantage": "grpo"}
    return {
        "model": sizes.small_model,
        "batch": {"prompt_len": 192, "response_len": 8},
        "roles": {"main": {"engine": "evolve", "gpus": 1, "settings": settings}},
    }

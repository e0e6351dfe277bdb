"""`make check-traces`: the engines' traced peaks at 8B and 70B, beside their plans'."""

from workloads.traced import Case


def train(model, gpus, seq_len, passes, options=None, **pin):
    batch = {"global_batch": gpus // pin.get("tp", 1) * pin["micro_batch"] * passes}
    pin = {"tp": 1, "dp": gpus // pin.get("tp", 1)} | pin
    return Case(model, gpus, "train", batch | {"seq_len": seq_len}, {"*": pin}, options or {})


def rl(model, gpus, flow, prompts, samples, lengths, pins=None, **options):
    batch = {"global_batch": prompts, "samples_per_prompt": samples}
    batch |= {"prompt_len": lengths[0], "response_len": lengths[1]}
    return Case(model, gpus, flow, batch, pins or {}, options)


SMALL, LARGE = "llama-3-8b", "llama-3-70b"
OFFLOAD = {"offload_optimizer": True}
CASES = [
    train(SMALL, 8, 4096, 1, zero=3, micro_batch=1, recompute="none"),
    train(SMALL, 8, 4096, 2, zero=3, micro_batch=2, recompute="full"),
    train(SMALL, 16, 2048, 2, zero=2, micro_batch=1, recompute="none"),
    train(SMALL, 8, 4096, 1, tp=4, zero=0, micro_batch=1, recompute="none"),
    train(SMALL, 8, 8192, 2, tp=2, zero=3, micro_batch=1, recompute="full"),
    train(SMALL, 1, 4096, 2, OFFLOAD, zero=0, micro_batch=1, recompute="full"),
    train(SMALL, 8, 2048, 1, {"dtype": "fp32"}, zero=3, micro_batch=1, recompute="full"),
    train(LARGE, 64, 8192, 1, zero=3, micro_batch=1, recompute="full"),
    train(LARGE, 64, 4096, 2, tp=8, zero=3, micro_batch=2, recompute="full"),
    train(LARGE, 16, 4096, 1, OFFLOAD, zero=3, micro_batch=2, recompute="full"),
    rl(SMALL, 8, "grpo", 8, 4, (512, 512)),
    rl(SMALL, 16, "ppo", 64, 1, (512, 512)),
    rl(SMALL, 8, "ppo", 32, 1, (1024, 256), offload=True),
    rl(LARGE, 64, "grpo", 32, 4, (1024, 512)),
    rl(LARGE, 128, "ppo", 128, 1, (512, 512)),
]

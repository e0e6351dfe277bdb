"""Run DeepSpeed's own `DeepSpeedConfig` on each case."""

import json
from unittest.mock import patch

from answering import answer
from deepspeed.runtime import config as deepspeed_config


def understand(case):
    with (
        patch.object(deepspeed_config.dist, "get_rank", return_value=0),
        patch.object(deepspeed_config.dist, "get_world_size", return_value=case["gpus"]),
    ):
        config = deepspeed_config.DeepSpeedConfig(json.loads(case["files"]["deepspeed.json"]))
    half = "fp16" if config.float16_config.enabled else "fp32"
    return {
        "train": {
            "dp": config.world_size,
            "tp": 1,
            "pp": 1,
            "zero": config.zero_optimization_stage,
            "micro_batch": config.train_micro_batch_size_per_gpu,
            "step_batch": config.train_batch_size,
            "offload": config.zero_config.offload_optimizer.device == "cpu",
            "dtype": "bf16" if config.bfloat16_config.enabled else half,
        }
    }


answer(understand)

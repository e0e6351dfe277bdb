"""Apply each case to NeMo RL's own example config, and build its `MasterConfig` from that."""

import os
import sys
from pathlib import Path

from answering import answer
from omegaconf import OmegaConf
from stand_ins import stand_in_for

CHECKOUT = Path(os.environ["MESHWRIGHT_NEMO_RL"])
sys.path[:0] = [str(CHECKOUT), str(Path(__file__).parents[2])]

import transformers.models.auto.processing_auto  # noqa: E402, F401  Before the stand-ins.

stand_in_for("zmq", "mlflow", "swanlab", "matplotlib", "soundfile", "scipy", "pynvml")
stand_in_for("uvicorn", "fastapi", "ruamel")

from engines.rl_readers import nemo_rl_calls  # noqa: E402
from nemo_rl.algorithms import grpo, ppo  # noqa: E402
from nemo_rl.utils import config as configs  # noqa: E402


def leaves(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def understand(case):
    _, path, *overrides = case["args"]
    config = configs.parse_hydra_overrides(configs.load_config(CHECKOUT / path), overrides)
    config = OmegaConf.to_container(config, resolve=True)
    (ppo if "ppo" in config else grpo).MasterConfig(**config)
    settings = dict(leaves(config))
    for model in ("policy", "value"):
        if not settings.get(f"{model}.sequence_packing.enabled"):
            settings[f"{model}.sequence_packing.train_mb_tokens"] = 0
    return nemo_rl_calls(settings, case["gpus"])


configs.register_omegaconf_resolvers()
answer(understand)

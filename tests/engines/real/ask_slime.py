"""Run slime's own `parse_args` on each case, over Megatron's and SGLang's parsers."""

import argparse
import os
import sys
from pathlib import Path
from unittest.mock import patch

import transformers.models.auto.processing_auto  # noqa: F401  Before the stand-ins.
from answering import answer
from megatron.core.transformer import transformer_config
from megatron.training import arguments as megatron_arguments
from stand_ins import stand_in_for

sys.path[:0] = [os.environ["MESHWRIGHT_SLIME"], f"{sys.prefix}/rl"]
stand_in_for("sglang_router", "pybase64", "zmq", "uvloop", "fastapi", "uvicorn", "starlette")
stand_in_for("torchvision", "IPython", "megatron.training.tokenizer", "sglang.lang", "sglang.utils")
stand_in_for(*(f"sglang.srt.{name}" for name in ("configs", "connector", "entrypoints", "layers")))
stand_in_for(*(f"sglang.srt.{name}" for name in ("function_call", "lora", "parser")))
stand_in_for("sglang.srt.utils.hf_transformers_patches")

from slime.backends.megatron_utils import arguments as trainer_arguments  # noqa: E402
from slime.utils.arguments import parse_args  # noqa: E402


def understand(case):
    sys.argv = ["train.py", *case["args"]]
    for name, text in case["files"].items():
        Path(name).write_text(text)
    args = parse_args()
    # Its parsers pass over a flag that they do not know.
    unknown = {word for word in case["args"] if word.startswith("--")} - FLAGS
    assert not unknown, unknown
    gpus = args.actor_num_nodes * args.actor_num_gpus_per_node
    degrees = {
        "dp": args.data_parallel_size,
        "tp": args.tensor_model_parallel_size,
        "pp": args.pipeline_model_parallel_size,
        "cp": args.context_parallel_size,
        "ep": args.expert_model_parallel_size,
    }
    tp = args.sglang_tp_size // args.sglang_dp_size
    calls = {
        "actor_train": degrees
        | {
            "step_batch": args.global_batch_size,
            "batch": args.rollout_batch_size * args.n_samples_per_prompt,
            "micro_batch": args.micro_batch_size,
            "token_budget": args.max_tokens_per_gpu if args.use_dynamic_batch_size else 0,
            "recompute": args.recompute_granularity or "none",
            "dtype": "bf16" if args.bf16 else "fp16",
        },
        "actor_generate": {
            "dp": args.rollout_num_gpus / (tp * args.sglang_pp_size),
            "tp": tp,
            "pp": args.sglang_pp_size,
            "ep": args.sglang_ep_size,
            "micro_batch": args.sglang_max_running_requests / args.sglang_dp_size,
            "memory_percent": round(100 * args.sglang_mem_fraction_static),
            "first_gpu": 0 if args.colocate else gpus,
        },
    }
    if args.use_kl_loss or args.kl_coef:
        calls["reference_score"] = degrees
    if args.use_critic:
        calls |= {"critic_score": degrees, "critic_train": degrees}
    return calls


FLAGS, CONTAINER = set(), argparse._ActionsContainer
add_action = CONTAINER._add_action


def note_flags(parser, action):
    FLAGS.update(action.option_strings)
    return add_action(parser, action)


with (
    patch.object(CONTAINER, "_add_action", note_flags),
    # slime adds a few flags that Megatron has gained since the commit that it pins.
    patch.object(CONTAINER, "_handle_conflict_error", CONTAINER._handle_conflict_resolve),
    # The validation asks the GPU for its generation, and reads the checkpoint's config.
    patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    patch.object(megatron_arguments, "get_device_arch_version", return_value=9),
    patch.object(transformer_config, "is_te_min_version", return_value=True),
    patch.object(trainer_arguments, "AutoConfig"),
    patch.object(trainer_arguments, "_hf_validate_args"),
    patch.object(trainer_arguments, "_vocab_size_with_padding", lambda size, _: size),
):
    answer(understand)

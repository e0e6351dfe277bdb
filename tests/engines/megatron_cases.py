"""Random plans that use Megatron's options for speed and memory."""

from dataclasses import replace

from engines.cases import by_hand, job, random_model

from meshwright.base.errors import InputError
from meshwright.engines import find_engine
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.job import Batch
from meshwright.spec.layout import Layout

OPTIONS = {
    "dtype": ["fp8"],
    "tp_overlap": [False],
    "dp_overlap": [False],
    "ep_overlap": [False],
    "training_graphs": [True, False],
    "token_budget": [512, 2048],
    "dispatcher": ["alltoall", "deepep", "hybridep"],
    "recompute_modules": [("core_attn",), ("mlp", "layernorm"), ("moe",)],
    "fp8_recipe": ["delayed", "blockwise"],
    "fp8_param_gather": [False],
    "grad_dtype": ["bf16", "fp32"],
    "optimizer_dtype": ["bf16"],
    "optimizer": ["muon", "adamw_8bit"],
    "offload_activations": [True],
}


def tuned_plan(rng):
    """Return a plan that the engine accepts, often with uneven chunks."""
    while True:
        options = {key: rng.choice(values) for key, values in OPTIONS.items() if rng.random() < 0.3}
        tp, pp, vpp = rng.choice((1, 2)), rng.choice((1, 1, 2, 4, 8)), rng.choice((1, 1, 2, 3, 4))
        recompute = rng.choice(("none", "selective", "full"))
        some = rng.choice((0, 1, 2)) if recompute == "full" else 0
        ep, zero = rng.choice((1, 2, 4)), rng.choice((0, 1, 3))
        layout = Layout(32 // (tp * pp), tp, pp, vpp, 1, ep, zero, 1, recompute)
        drawn = job(gpus=32, batch=Batch(global_batch=256, seq_len=512), **options)
        model = resolve_model("gpt-oss-20b") if rng.random() < 0.1 else random_model(rng)
        drawn = replace(drawn, model=model)
        layout = replace(layout, recompute_layers=some, fsdp_group=rng.choice((0, 0, 0, 4)))
        try:
            plan = by_hand("megatron", drawn, {"*": layout})
            find_engine("megatron").export(plan)
        except InputError:
            continue
        return plan

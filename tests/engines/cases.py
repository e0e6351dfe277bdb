"""Random jobs, and random plans from anywhere in an engine's space, the slow corners included."""

from dataclasses import replace
from itertools import product

import numpy as np

from meshwright.base.errors import InputError
from meshwright.cost.layouts import Layouts, allowed
from meshwright.engines import find_engine
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import LAYOUT_KEYS, Layout
from meshwright.spec.placement import Placement, Plan
from meshwright.spec.regimes import ASYNCHRONOUS
from meshwright.spec.rules import POSSIBLE

TRAINERS = ("megatron", "megatron-bridge", "deepspeed", "torchtitan", "maxtext", "mindspeed")
RL = ("verl", "slime", "areal", "nemo-rl")
HUGGING_FACE = ("trainer", "trl", "axolotl", "llamafactory")
EXPORTERS = (*TRAINERS, *HUGGING_FACE, *RL, "realhf")
CATALOGUE = (
    "llama-3-8b",
    "llama-3.1-70b",
    "llama-3.1-405b",
    "qwen2.5-7b",
    "qwen3-1.7b",
    "qwen3-30b-a3b",
    "mixtral-8x7b",
    "mistral-7b",
    "deepseek-v2",
    "deepseek-v3",
    "gpt-3-6.7b",
)
_MOE = ("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe")
_DEGREES = (1, 2, 3, 4, 6, 8)
_GRID = np.array([*product(_DEGREES, _DEGREES, (1, 2), (1, 2, 4), (1, 2, 4, 8, 16))])


def job(model="llama-3-8b", flow="train", gpus=8, device="h100", per_node=8, **options):
    cluster = Cluster(find_device(device), gpus, min(gpus, per_node))
    return Job(resolve_model(model), cluster, flow, **options)


def by_hand(name, job, layouts, first_gpus=None):
    """Return a plan that gives each call its layout, or that of `*`."""
    flow = build_flow(find_engine(name).prepare(job))
    calls = {
        call.name: Placement(
            (first_gpus or {}).get(call.name, 0), layouts.get(call.name) or layouts["*"]
        )
        for call in flow.calls
    }
    return Plan(calls, tuple(calls), flow=flow, cluster=job.cluster, engine=name)


def plain_plan(name):
    """Return a plan of the engine's usual flow on two nodes."""
    trainer = Layout(dp=16, zero=1 if name in ("megatron", "megatron-bridge", "realhf") else 3)
    if name not in RL:
        return by_hand(name, job(flow=find_engine(name).flows[0], gpus=16), {"*": trainer})
    layouts = {"*": Layout(dp=8, zero=1), "actor_generate": Layout(dp=4, tp=2, micro_batch=8)}
    grpo = job(flow="async-grpo", gpus=16)
    return by_hand(name, grpo, layouts, {"actor_generate": 8})


def random_model(rng):
    if rng.random() < 0.4:
        return resolve_model(rng.choice(CATALOGUE))
    kv_heads = rng.choice((1, 2, 3, 4, 8))
    shape = {
        "family": rng.choice(("llama", "llama", "qwen2", "qwen3", *_MOE)),
        "layers": rng.choice((2, 5, 8, 12, 13, 24)),
        "hidden": rng.choice((192, 256, 768)),
        "heads": kv_heads * rng.choice((1, 2, 4, 6)),
        "kv_heads": kv_heads,
        "head_dim": 64,
        "ffn": rng.choice((384, 1024, 1100)),
        "vocab": rng.choice((1536, 2048, 5001)),
        "tied_embeddings": rng.random() < 0.2,
    }
    if shape["family"] in _MOE:
        shape |= {"experts": rng.choice((4, 6, 16)), "top_k": rng.choice((1, 2)), "expert_ffn": 192}
        shape["shared_experts"] = int(shape["family"] in ("qwen2_moe", "glm4_moe"))
    return resolve_model(shape)


def _with_rl_choices(engine, job, rng):
    """Return the job with a regime, a token budget and a reward model, or without."""
    asynchronous = job.flow.startswith("async-")
    regimes = [each for each in engine.regimes if (each in ASYNCHRONOUS) == asynchronous]
    job = replace(job, regime=rng.choice(regimes), token_budget=rng.choice((0, 4096, 10000)))
    if engine.name == "nemo-rl" and not job.token_budget:
        job = replace(job, packing=False)
    if "reward" in engine.model_settings and "reward" not in job.without and rng.random() < 0.5:
        job = replace(job, models={"reward": job.model})
    return job


def random_job(name, rng):
    """Return a job that the engine does not refuse outright."""
    engine = find_engine(name)
    while True:
        per_node = rng.choice((2, 4, 8))
        device = find_device(rng.choice(("h100", "a100-80gb", "mi300x", "h200")))
        cluster = Cluster(device, per_node * rng.choice((1, 2, 3, 4, 6, 8)), per_node)
        flow = rng.choice(engine.flows)
        batch = Batch(global_batch=rng.choice((48, 96, 256)), seq_len=rng.choice((512, 1020, 8192)))
        if flow not in ("train", "sft", "dpo"):
            batch = replace(
                batch, samples_per_prompt=rng.choice((1, 4)), minibatches=rng.choice((1, 2))
            )
        drawn = Job(
            random_model(rng),
            cluster,
            flow,
            without=tuple(m for m in ("reward", "reference") if name in RL and rng.random() < 0.3),
            batch=batch,
            dtype=rng.choice((None, None, None, "fp16", "fp8", "fp32")),
            offload=name in RL and rng.random() < 0.3,
            offload_optimizer=rng.random() < 0.2,
            lora_rank=16 * (rng.random() < 0.15),
        )
        try:
            drawn = engine.prepare(_with_rl_choices(engine, drawn, rng) if name in RL else drawn)
            engine.space(build_flow(drawn), cluster)
        except InputError:
            continue
        return drawn


def _layouts(call, gpus):
    trains = call.kind == "train"
    grid = _GRID[gpus % (_GRID[:, 0] * _GRID[:, 1] * _GRID[:, 3]) == 0]
    grid = grid[(grid[:, 2] == 1) | trains]
    rest = np.array(
        [*product(range(4) if trains else (0, 3), (1, 2, 3), range(3 if trains else 1))]
    )
    rows = np.hstack([grid.repeat(len(rest), 0), np.tile(rest, (len(grid), 1))])
    dp = gpus // (rows[:, 0] * rows[:, 1] * rows[:, 3])
    return Layouts.with_defaults(**dict(zip(LAYOUT_KEYS, [dp, *rows.T], strict=False)))


def random_placements(job, space, flow, rng):
    cluster, calls = job.cluster, {}
    each = cluster.gpus_per_node
    sizes = [n for n in (1, 2, 4) if n < each] + [*range(each, cluster.gpus + 1, each)]
    groups = rng.choice(space.arrangements or [[[call.name] for call in flow.calls]])
    together = any({"generate", "train"} <= {flow.call(n).kind for n in g} for g in groups)
    if space.arrangements and flow.regime and together != (flow.regime == "colocated"):
        return None
    served = space.engine in RL or space.framework.endswith("+vllm")
    start, memory_percent = 0, rng.randrange(20, 90) if served else 0
    for group in groups:
        gpus = rng.choices(sizes, weights=sizes)[0]
        if len(groups) > 1 and not space.arrangements:
            step = min(gpus, each)
            start = step * rng.randrange((cluster.gpus - gpus) // step + 1)
        if start % min(gpus, each) or start + gpus > cluster.gpus:
            return None
        for call in sorted(map(flow.call, group), key=lambda call: call.kind != "train"):
            x = _layouts(call, gpus)
            mask = allowed((*POSSIBLE, *space.rules), call, cluster, x)
            peers = [n for g in space.same_degrees if call.name in g for n in g if n in calls]
            for peer in (calls[name].layout for name in peers):
                for key in ("dp", "tp", "pp", "cp", "ep"):
                    mask &= getattr(x, key) == getattr(peer, key)
                mask &= (x.zero == 3) == (peer.zero == 3)
            if call.token_budget and call.weights != "reward":
                mask &= x.micro_batch == 1
            if not mask.any():
                return None
            layout = x.row(rng.choice(np.flatnonzero(mask)))
            if call.kind == "generate":
                layout = replace(layout, memory_percent=memory_percent)
            calls[call.name] = Placement(start, layout, active_bytes=20 << 30)
        start += gpus
    return calls


def random_plan(name, rng):
    while True:
        drawn = random_job(name, rng)
        flow = build_flow(drawn)
        if calls := random_placements(
            drawn, find_engine(name).space(flow, drawn.cluster), flow, rng
        ):
            order = tuple(call.name for call in flow.calls)
            return Plan(calls, order, flow=flow, cluster=drawn.cluster, engine=name)


def meaning(plan):
    """Return what an export has to convey of each call, in the terms of `readers`."""
    return {
        call.name: vars(plan.calls[call.name].layout)
        | {
            "first_gpu": plan.calls[call.name].first_gpu,
            "step_batch": call.global_batch // call.minibatches,
            "batch": call.global_batch,
            "seq_len": call.seq_len,
            "offload": call.offload,
            "lora_rank": call.lora_rank,
            "token_budget": call.token_budget,
            "offload_activations": call.offload_activations,
            "dtype": call.dtype,
        }
        for call in plan.flow.calls
    }


def assert_conveyed(understood, plan):
    wanted = meaning(plan)
    assert understood.keys() == wanted.keys()
    for name, facts in understood.items():
        assert facts.keys() >= {"dp", "tp", "pp"}
        assert facts == {key: wanted[name][key] for key in facts}, (name, wanted[name])

"""Generation: prefill, then decoding steps until the longest response ends."""

from dataclasses import replace

import numpy as np

from meshwright.cost.case import Case
from meshwright.cost.collectives import all_to_all_seconds, ring, send_seconds
from meshwright.cost.columns import Num, Parts, pick, smooth_max, some, total
from meshwright.cost.layers import (
    ATTENTION_OPS,
    LATENT_OPS,
    MLP_OPS,
    MicroBatch,
    attention_products,
    expert_products,
    mlp_products,
)
from meshwright.cost.memory import Memory, model_states, resident, usable, with_overheads
from meshwright.cost.stages import Stage, held_by, telling_stages
from meshwright.cost.training import passes_time, reload_seconds

PREFILL_TOKENS = 8192
"""An engine that refills prefills about so many tokens in a pass."""
CACHE_SHARE = 0.9
"""Of a device's memory, what serving engines take by default."""
ROUTER_KERNELS = 6
EULER = 0.5772


def generation(case: Case) -> tuple[Parts, Memory]:
    """Return the time and the memory of a call that generates."""
    stages = telling_stages(case)
    if some(case.traits.sizes_cache):
        case = _within_memory(case, stages)
    parts = {"prefill": _prefill(case, stages)} | _decode(case, stages[0])
    parts = {name: case.constants.generate_time * value for name, value in parts.items()}
    parts["offload"] = reload_seconds(case, held_by(case, stages[0]))
    memory = _memory(case, stages)
    return parts, Memory(memory, resident(case, memory))


def _cache_bytes(case: Case, length: Num) -> Num:
    """Return one sequence's KV cache in one layer. tp cannot split a latent cache."""
    s = case.shape
    width = pick(s.latent > 0, s.latent_cache, case.kv_width)
    tokens = length - s.window_share * np.maximum(length - s.window, 0)
    return tokens * width * case.work.size / case.degrees.cp


def _prompts_per_pass(case: Case) -> Num:
    prompt = np.maximum(case.work.seq_len - case.work.response_len, 1)
    packed = np.minimum(np.ceil(PREFILL_TOKENS / prompt), case.micro_batch)
    return pick(case.traits.refills, packed, case.micro_batch)


def _memory(case: Case, stages: list[Stage]) -> Parts:
    s, x, work = case.shape, case.degrees, case.work
    states = [model_states(case, held_by(case, stage)) for stage in stages]
    weights = states[0]["weights"]
    for other in states[1:]:
        weights = np.maximum(weights, other["weights"])
    widest = np.maximum(s.ffn * (s.layers > s.moe_layers), s.top_k * (s.expert_ffn + s.hidden))
    per_token = work.size * ((s.mlp_inputs + 1) * widest / x.tp + 4 * s.hidden)
    prompt_tokens = _prompts_per_pass(case) * (work.seq_len - work.response_len)
    parts = {
        "weights": weights,
        "kv_cache": case.micro_batch * stages[0].layers * _cache_bytes(case, work.seq_len),
        "activations": prompt_tokens * per_token,
        # The sampler sees every sequence's whole vocabulary, in fp32, and sorts a copy.
        "logits": case.micro_batch * s.outputs * 12,
        "buffers": 2 * states[0]["buffers"],
    }
    return with_overheads(case, parts, parts["activations"] + parts["logits"])


def _within_memory(case: Case, stages: list[Stage]) -> Case:
    """Lower the sequences decoded at once to what the cache has room for."""
    parts = _memory(case, stages)
    limit = np.minimum(CACHE_SHARE * case.hardware.memory_bytes, usable(case.hardware))
    room = (limit - total(parts) + parts["kv_cache"]) / parts["kv_cache"] * case.micro_batch
    fitting = np.clip(np.floor(room), 1, case.micro_batch)
    at_once = pick(case.traits.sizes_cache, fitting, case.micro_batch)
    return replace(case, degrees=replace(case.degrees, micro_batch=at_once))


def _serving(case: Case) -> Case:
    """Return the case with a serving engine's kernels in place of training's."""
    k = case.constants
    constants = replace(k, gemm=k.gemm * k.decode_gemm, memory=k.decode_memory)
    return replace(case, constants=constants, traits=replace(case.traits, sequence_parallel=False))


def _prefill(case: Case, stages: list[Stage]) -> Num:
    prompt = np.maximum(case.work.seq_len - case.work.response_len, 1)
    work = replace(case.work, seq_len=prompt, response_len=0, mean_response_len=0)
    degrees = replace(case.degrees, micro_batch=_prompts_per_pass(case))
    prefill = replace(_serving(case), work=work, degrees=degrees)
    return total(passes_time(prefill, stages, logits=False))


def response_scale(longest: Num, mean: Num) -> Num:
    """Return the scale of the exponential lengths that, cut off at `longest`, have this mean."""
    share = np.minimum(mean / longest, 1 - 1e-9)
    # Newton's method on (1 - exp(-x)) / x = share, from above the root.
    x = np.minimum(1 / share, 4 * (1 - share) / share)
    for _ in range(6):
        x = x - (-np.expm1(-x) - share * x) / (np.exp(-x) - share)
    return longest / np.maximum(x, 1e-9)


def _decode(case: Case, stage: Stage) -> Parts:
    work, traits = case.work, case.traits
    most, mean, at_once = work.response_len, work.mean_response_len, case.micro_batch
    longest, behind = most, most / 2
    if some(mean < most):
        scale = response_scale(most, mean)
        # The call ends with the longest response among the last that all ranks started.
        drawn = scale * (np.log(at_once * case.degrees.dp) + EULER)
        longest = pick(mean < most, np.clip(drawn, mean, most), most)
        # Long responses take more steps, so a step sees more than half the mean length.
        weighted = scale * (1 - most * np.exp(-most / scale) / mean)
        behind = pick(mean < 0.99 * most, weighted, behind)
    waves = case.micro_batches
    refilled = (case.sequences / at_once - 1) * mean + longest
    # Equal responses end together, so even an engine that refills runs in waves.
    evenness = (mean / most) ** 4
    refilled = refilled + evenness * (waves - case.sequences / at_once) * mean
    steps = pick(traits.refills, refilled, waves * longest)
    running = pick(traits.refills, case.sequences * mean / steps, case.sequences / waves)
    context = work.seq_len - most + pick(traits.refills, behind, longest / 2)
    step = _decode_step(_serving(case), stage, np.maximum(running, 1), context)
    return {name: steps * value for name, value in step.items()}


def _decode_step(case: Case, stage: Stage, running: Num, context: Num) -> Parts:
    s, x, k, hardware = case.shape, case.degrees, case.constants, case.hardware
    # A pipeline works on pp groups at once, and each group passes through every layer.
    group = np.maximum(running / x.pp, 1)
    batch = MicroBatch(case, group, x.cp)
    layers = pick(running >= x.pp, stage.layers * x.pp, s.layers)
    moe = layers * s.moe_layers / s.layers
    outputs = s.outputs / x.tp
    products = (
        layers * attention_products(batch)[0] + (layers - moe) * mlp_products(batch, s.ffn)[0]
    )
    products = products + batch.products(group, outputs * s.hidden, outputs, case.flop_rate)
    reading = _cache_bytes(case, context) / (hardware.memory_rate * k.decode_cache)
    depth = pick(s.latent > 0, 2 * s.latent_cache, s.qk_dim + s.v_dim)
    scoring = context * 2 * depth * s.heads / (x.tp * x.cp * hardware.flops * k.attention)
    stream = group * s.hidden * case.work.size
    circle = ring(case, x.tp * x.cp, 1.0)
    latency = circle.latency_s * k.decode_reduce_s / k.link_latency_s
    parts = {
        "decode_cache": layers * group * smooth_max(reading, scoring),
        "tensor_parallel": 2 * layers * (2 * stream * circle.seconds_per_byte + latency),
        "pipeline_sends": (x.pp > 1)
        * x.pp
        * (k.handover_s + send_seconds(case, stream, case.gpus > hardware.domain)),
    }
    if some(s.experts):
        products = products + moe * (
            expert_products(batch)[0] + mlp_products(batch, s.shared_ffn)[0]
        )
        parts["expert_parallel"] = 2 * moe * all_to_all_seconds(case, group / x.tp)
    if some(x.zero == 3):
        whole = held_by(case, stage)
        size = (whole.dense + whole.routed) * case.work.size
        gather = ring(case, case.replicas, x.tp).seconds(size, stage.layers)
        parts["data_parallel"] = (x.zero == 3) * (x.pp == 1) * gather
    ops = layers * (ATTENTION_OPS + MLP_OPS + LATENT_OPS * (s.latent > 0)) + moe * ROUTER_KERNELS
    busy = products + total(parts)
    device, host = busy + ops * k.decode_kernel_s, (1 - case.traits.graphs) * ops * k.launch_s
    elapsed = pick(hardware.cpu, busy + ops * k.launch_s * hardware.cpu, smooth_max(device, host))
    return parts | {
        "decode_weights": products,
        "launch": elapsed - busy,
        # Every stage of a pipeline schedules the step for itself.
        "sampling": x.pp * k.decode_step_s + running * k.decode_sequence_s,
    }

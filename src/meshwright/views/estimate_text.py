"""What `mw estimate` prints."""

from collections.abc import Sequence
from typing import Any

from meshwright.base.units import format_bytes, format_seconds
from meshwright.measure.text import plain
from meshwright.runs.estimating import Breakdown
from meshwright.runs.other_regimes import regime_as_json
from meshwright.views.hardware_text import network_sentence, unmeasured_sentences
from meshwright.views.length_text import length_lines
from meshwright.views.part_names import part_name
from meshwright.views.rl_text import rl_estimate_text
from meshwright.views.table import Table, share_rows
from meshwright.views.traced_text import traced_lines
from meshwright.views.widths_text import width_lines

_REMEDIES = {
    "elementwise": "Fused kernels or torch.compile shorten it.",
    "launch": "A larger micro-batch, less tp or CUDA graphs shorten it.",
    "tensor_parallel": "Less tp, or overlap, shortens it.",
    "context_parallel": "Less cp, or cp inside a node, shortens it.",
    "expert_parallel": "Keeping ep inside a node shortens it.",
    "data_parallel": "More tokens per GPU, or a lower ZeRO stage, hide it.",
    "bubble": "More micro-batches, more vpp or less pp shorten it.",
    "pipeline_sends": "Less vpp or a larger micro-batch shortens it.",
    "optimizer": "A larger batch or ZeRO spreads it.",
    "decode_weights": "More tp, or more sequences at once, spreads it.",
    "decode_cache": "It goes with the sequences' lengths; more GPUs spread it.",
    "offload": "More tokens in a micro-batch hide it; more GPUs spread it.",
    "scoring_pass": "Using the rollout's log-probs saves it, and changes the algorithm.",
    "imbalance": "A token budget, fewer minibatches or less dp shorten it.",
    "sampling": "More dp spreads it.",
}


def estimates_json(found: Sequence[Breakdown]) -> dict[str, Any]:
    main = next((each for each in found if each.call.weights == "actor"), found[0])
    whole: dict[str, Any] = {"parameters": main.call.model.parameters, "verdict": main.flow_verdict}
    whole["device_gb"] = main.device_gb
    if step := main.step:
        whole |= {"step_s": step.iteration_s, "iteration_s": step.iteration_s}
        whole |= {
            "phases": step.phases,
            "fits": step.verdict != "does_not_fit" and main.flow_bytes <= main.usable_bytes,
        }
        whole |= regime_as_json(step)
    calls = {each.call.name: each.as_json() for each in found}
    return (main.as_json() if len(found) == 1 else whole) | {"calls": calls}


def estimates_text(found: Sequence[Breakdown]) -> str:
    """Return each call's estimate and, for several, the verdict on the GPUs that they share."""
    parts = [estimate_text(each) for each in found]
    if len(found) > 1:
        parts += [rl_estimate_text(found[0].step)] if found[0].step else []
        parts.append(flow_verdict_text(found[0]))
    return "\n\n\n".join(parts)


def flow_verdict_text(found: Breakdown) -> str:
    words = {"fits": "fits", "tight": "is tight", "does_not_fit": "does NOT fit"}
    return (
        f"With all calls together, the fullest GPU holds {format_bytes(found.flow_bytes)} of "
        f"{format_bytes(found.usable_bytes)}, so the flow {words[found.flow_verdict]}."
    )


def estimate_text(found: Breakdown) -> str:
    call, layout = found.call, found.layout
    title = (
        f"{call.name} of {call.model.name} on {layout.gpus} x {found.cluster.device.name}: {layout}"
    )
    batch = f"Batch: {call.global_batch} sequences of {call.seq_len} tokens, {call.dtype}"
    notes = [*length_lines([call]), *traced_lines([call]), *width_lines([call])]
    times = share_rows(found.time_parts, part_name, format_seconds, found.time_s)
    sizes = [(part_name(part), format_bytes(size)) for part, size in found.memory_parts.items()]
    return "\n\n".join(
        (
            "\n".join((plain(title), batch, *notes)),
            Table(("time", format_seconds(found.time_s), ""), times).text(),
            Table(("memory reserved", format_bytes(found.reserved_bytes)), sizes).text(),
            *_host_table(found),
            "\n".join((_speed(found), _bottleneck(found), _fit(found), *_basis(found))),
        )
    )


def _basis(found: Breakdown) -> list[str]:
    """Return what the estimate assumes, and how far to trust it."""
    caution = unmeasured_sentences(found.cluster.device, found.calibrated)
    return [network_sentence(found.cluster), *caution, _likely_error(found)]


def _host_table(found: Breakdown) -> list[str]:
    if not found.host_parts:
        return []
    sizes = [(part_name(part), format_bytes(size)) for part, size in found.host_parts.items()]
    header = ("on the host, per GPU", format_bytes(sum(found.host_parts.values())))
    return [Table(header, sizes).text()]


def _speed(found: Breakdown) -> str:
    mfu = f", MFU {found.mfu:.0%}" if found.mfu else ""
    if mfu and found.call.dtype == "fp8":
        mfu += " of the bf16 peak"
    return f"Throughput: {found.tokens_per_gpu_s:,.0f} tokens/s per GPU{mfu}."


def _bottleneck(found: Breakdown) -> str:
    overhead = found.largest_overhead
    text = f"Bottleneck: {part_name(found.bottleneck)}."
    if overhead != found.bottleneck:
        text += f" Largest overhead: {part_name(overhead)}."
    return f"{text} {_REMEDIES.get(overhead, '')}".rstrip()


def _fit(found: Breakdown) -> str:
    if found.exceeded_limit == "host memory":
        return (
            f"It does NOT fit: it needs {found.host}. A GPU holds "
            f"{format_bytes(found.reserved_bytes)} of {format_bytes(found.usable_bytes)}."
        )
    return (
        f"{_device_fit(found)} It needs {found.host}." if found.host_parts else _device_fit(found)
    )


def _device_fit(found: Breakdown) -> str:
    spare, whole = found.usable_bytes - found.reserved_bytes, found.cluster.device.memory_bytes
    if found.verdict == "fits":
        verdict = f"It fits, with {format_bytes(spare)} to spare"
    elif found.verdict == "tight":
        side = "under" if spare >= 0 else "over"
        verdict = (
            f"It is tight and may run out of memory, at {format_bytes(abs(spare))} {side} the "
            "limit, which is within the estimate's error"
        )
    else:
        verdict = f"It does NOT fit, by {format_bytes(-spare)}"
    return (
        f"{verdict}: {format_bytes(found.allocated_bytes)} allocated; "
        f"{format_bytes(found.usable_bytes)} of {format_bytes(whole)} is usable after the "
        "context and a margin."
    )


def _likely_error(found: Breakdown) -> str:
    errors = [
        f"{what} {error:.0%}"
        for what, error in (("time", found.time_error), ("memory", found.memory_error))
        if error is not None
    ]
    likely = f"Likely error (median): {', '.join(errors)}." if errors else "Its error is unknown."
    if found.calibrated:
        return f"Calibrated. {likely}"
    how = "mw calibrate --probe" if found.cluster.device.vendor == "cpu" else "mw calibrate"
    return f"Not calibrated; see `{how}`. {likely}"

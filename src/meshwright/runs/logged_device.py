"""The kind of GPU that a log's job ran on, which few logs name."""

from meshwright.base.units import GIB
from meshwright.cost.flops import train_flops
from meshwright.engines.reading.logs import LoggedSettings
from meshwright.measure.metrics import Summary
from meshwright.spec.cluster import Device
from meshwright.spec.devices import DEVICES, match_device
from meshwright.spec.model import Model

# The peak TFLOP/s by which verl divides for its MFU, from its flops_counter.py. Of devices that
# share a peak or a size, the more usual comes first.
_VERL_PEAKS = {
    "h100": 989,
    "h200": 989,
    "a100-80gb": 312,
    "a100-40gb": 312,
    "h20": 148,
    "mi300x": 1336,
    "b200": 2250,
    "l20": 119.5,
}
_PEAK_TOLERANCE, _SIZE_TOLERANCE = 0.1, 0.03


def logged_device(
    logged: LoggedSettings | None, summary: Summary, model: Model | None
) -> tuple[Device, str] | None:
    """Return the device that a log points to, and a sentence that says how it does."""
    name, size = (logged.device_name, logged.device_gib) if logged else (None, None)
    size_bytes = round(size.value * GIB) if size and isinstance(size.value, int | float) else 0
    if name and (device := match_device(name.value, size_bytes) or match_device(name.value)):
        return device, f"Line {name.line} of the log names {name.value}."
    peak = _verl_peak_tflops(summary, model)
    names = [each for each in _VERL_PEAKS if each in DEVICES]
    signs = []
    if peak:
        names = [each for each in names if abs(peak / _VERL_PEAKS[each] - 1) < _PEAK_TOLERANCE]
        signs.append(f"its printed MFU implies a peak of about {peak:,.0f} TFLOP/s")
    if size and size_bytes:
        sizes = {each: DEVICES[each].memory_bytes for each in names}
        names = [each for each in names if abs(size_bytes / sizes[each] - 1) < _SIZE_TOLERANCE]
        signs.append(f"line {size.line} shows {size.value} GiB of memory")
    if not (names and signs):
        return None
    reason = f"The log names no device, but {' and '.join(signs)}, as with {names[0]}."
    return DEVICES[names[0]], f"{reason} If it was another, give --device."


def _verl_peak_tflops(summary: Summary, model: Model | None) -> float | None:
    """Return the peak that makes the actor's training as efficient as verl says that it was."""
    train_s, mfu, rate = summary.phases.get("train_s"), summary.engine_mfu, summary.tokens_per_gpu_s
    length = sum(summary.lengths.get(f"mean_{part}_len", 0) for part in ("prompt", "response"))
    is_colocated_verl = summary.dialect == "verl" and "wait_s" not in summary.phases
    if not (is_colocated_verl and model and train_s and mfu and rate and length >= 1):
        return None
    tokens_per_gpu = rate * (summary.mean_step_s or 0)
    # verl also counts the embedding as a matrix product.
    flops = train_flops(model, round(length)) / round(length) + 6 * model.vocab * model.hidden
    return float(tokens_per_gpu * flops / train_s / mfu / 1e12)

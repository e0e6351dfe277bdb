"""How far a measured time is likely to lie from its estimate, for each kind of job.

The shipped spreads come from held-out runs; see `benchmarks/time_ranges.py`.
"""

from functools import cache
from math import exp, log, log1p, sqrt
from pathlib import Path

from meshwright.base.files import read_document
from meshwright.cost.constants import FORMAT, SHIPPED_GENERATION, is_measured, scopes_of, shipped
from meshwright.cost.frameworks import key_for_call
from meshwright.spec.cluster import Device
from meshwright.spec.declaration import options_of
from meshwright.spec.flow import Call
from meshwright.spec.options import CallOptions
from meshwright.spec.placement import TimeRange
from meshwright.spec.profile import Profile

SPREADS_FORMAT = "spreads/1"
SHIPPED_SPREADS = Path(__file__).with_name("spreads.json")

_UNMEASURED_OPTIONS = (
    *("offload", "lora_rank", "qlora", "optimizer", "token_budget", "offload_parameters"),
    *("offload_activations", "mtp_layers"),
)
"""Options that change the time, and that none of the fitted runs has."""
_MEASURED_LAYERS = {"attention", "latent_attention", "mlp", "experts"}
_WIDTH_PER_MEDIAN = 2.44
"""Nine in ten normally distributed errors are within this multiple of the median one."""
_WIDEST = log(100)


@cache
def _widths() -> dict[str, float]:
    """Return the logarithm of each shipped spread."""
    spreads = read_document(SHIPPED_SPREADS, SPREADS_FORMAT)["spreads"]
    spreads |= read_document(SHIPPED_GENERATION, FORMAT)["spreads"]
    return {name: log(spread) for name, spread in spreads.items()}


def kind_of_job(call: Call) -> str:
    """Return the class of published runs whose errors apply to a call."""
    if call.kind == "generate":
        return "generate"
    return "experts" if call.model.experts else "dense"


def time_range(
    call: Call, device: Device, framework: str = "", profile: Profile | None = None
) -> TimeRange | None:
    """Return the range that holds four in five runs. On an uncalibrated CPU none is known."""
    widths = _widths()
    doubts = _unmeasured_parts(call)
    calibrated = profile and profile.covers(device.name)
    if profile and calibrated and call.kind in profile.errors:
        # A few similar runs can agree by chance, so the usual error after calibrating is a floor.
        width = max(_WIDTH_PER_MEDIAN * log1p(profile.errors[call.kind]), widths["calibrated"])
    elif device.vendor == "cpu":
        return None
    else:
        width = widths[kind_of_job(call)]
        if call.model.experts and call.kind != "generate":
            # Few sources have experts, so they are never taken to be easier than dense models.
            width = max(width, widths["dense"])
        key, generates = key_for_call(framework, call), call.kind == "generate"
        if not is_measured(device, generates=generates):
            doubts.append("this chip")
        if scopes_of(device, key, generates).get("framework") not in shipped()["factors"]:
            doubts.append("this framework" if key else "the framework (none is named)")
    # Each doubt adds as much variance as the worst chip or framework does when it is not fitted.
    added = max(widths["chip"], widths["framework"]) ** 2 - widths["dense"] ** 2
    spread = exp(min(sqrt(width**2 + len(doubts) * max(added, 0)), _WIDEST))
    return TimeRange(round(spread, 3), tuple(doubts))


def _unmeasured_parts(call: Call) -> list[str]:
    """Name the options and the kinds of layer whose time rests on formulas alone."""
    defaults = {option.name: option.default for option in options_of(CallOptions)}
    options = [name for name in _UNMEASURED_OPTIONS if getattr(call, name) != defaults[name]]
    kinds = {layer.kind for block in call.model.blocks for layer in block.layers}
    layers = [f"{kind.replace('_', ' ')} layers" for kind in sorted(kinds - _MEASURED_LAYERS)]
    return [*options, *layers, *(["a vision tower"] if call.model.vision else [])]

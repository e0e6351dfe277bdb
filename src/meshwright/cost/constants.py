"""The constants for a device and a framework: priors x shipped factors x a profile's factors."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from meshwright.base.files import read_document
from meshwright.spec.cluster import Device
from meshwright.spec.cost_constants import CPU_PRIORS, PRIORS, Constants, Factors
from meshwright.spec.profile import Profile

FORMAT = "constants/1"
SHIPPED = Path(__file__).with_name("constants.json")
SHIPPED_GENERATION = Path(__file__).with_name("generation_constants.json")
"""Serving engines have kernels of their own, so their factors have scopes of their own."""
# NVIDIA's recipes differ from Megatron-LM in their options, which are traits, and in no kernel.
_SAME_KERNELS = {"nemo": "megatron"}
_FIRST_RECENT_RELEASES = {"vllm": (0, 6), "sglang": (0, 3), "tensorrt-llm": (0, 13)}
"""The releases of September 2024, when vLLM cut the host's time in a step to a fraction."""


@cache
def shipped() -> dict[str, Any]:
    """Return the fitted `factors`, and the held-out `errors` of estimates made with them."""
    training, generation = (read_document(path, FORMAT) for path in (SHIPPED, SHIPPED_GENERATION))
    return {key: training[key] | generation[key] for key in ("factors", "errors")}


def is_dated(framework: str, release: str) -> bool:
    """Whether a serving engine's version is from before September 2024."""
    version = re.match(r"v?(\d{1,9})\.(\d{1,9})", release)
    first = _FIRST_RECENT_RELEASES.get(framework, ())
    return version is not None and tuple(map(int, version.groups())) < first


def scopes_of(
    device: Device, framework: str, generates: bool = False, dated: bool = False
) -> dict[str, str]:
    """Return the scopes of the shipped factors that apply, by their level.

    A `dated` serving engine has further scopes, which hold what was slower then.
    """
    if device.vendor == "cpu":
        return {}
    scopes = {"all": "all", "chip": f"chip:{device.chip or device.name}"}
    framework = _SAME_KERNELS.get(framework, framework)
    scopes |= {"framework": f"framework:{framework}"} if framework else {}
    if not generates:
        return scopes
    if dated:
        scopes |= {f"dated {level}": f"dated/{scope}" for level, scope in scopes.items()}
    return {level: f"generate/{scope}" for level, scope in scopes.items()}


def is_measured(device: Device, *, generates: bool = False) -> bool:
    """Whether runs on the device's chip are among those that the shipped factors were fitted to."""
    chip = scopes_of(device, "", generates).get("chip")
    return not device.unlisted and chip in shipped()["factors"]


def profile_scopes(device: Device, framework: str) -> dict[str, str]:
    """Return the scopes of a profile that apply, by their level. A CPU shares none with others."""
    own = f"device:{device.name}"
    if device.vendor == "cpu":
        return {"cpu": own}
    # What a profile learns of one of these two servers holds for the other.
    framework = "vllm" if framework == "sglang" else framework
    return {
        "device": own,
        "shared": "accelerators",
        "software": f"framework:{framework or 'generic'}",
    }


def constants_for(
    device: Device,
    framework: str,
    profile: Profile | None = None,
    base: Factors | None = None,
    generates: bool = False,
    dated: bool = False,
) -> Constants:
    """Return the constants in force. `base` stands in for the shipped factors."""
    base = shipped()["factors"] if base is None else base
    scopes = scopes_of(device, framework, generates, dated).values()
    factors = [base.get(scope, {}) for scope in scopes]
    if profile:
        scopes = profile_scopes(device, framework).values()
        factors += [profile.factors.get(scope, {}) for scope in scopes]
    values = dict(CPU_PRIORS if device.vendor == "cpu" else PRIORS)
    for scope in factors:
        for name, factor in scope.items():
            values[name] *= factor
    return Constants(**values)


def likely_error(what: str, device: Device, profile: Profile | None = None) -> float | None:
    """Return the median relative error of a kind of call's time, or of `memory`, if known."""
    if profile and profile.covers(device.name) and what in profile.errors:
        return profile.errors[what]
    measured = what == "memory" or is_measured(device, generates=what == "generate")
    if device.vendor == "cpu" or not measured:
        return None
    errors: dict[str, float] = shipped()["errors"]
    return errors.get(what)

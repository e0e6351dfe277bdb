"""The factors in force on the terms of an RL step: the shipped ones times a profile's."""

from functools import cache
from pathlib import Path
from typing import Any

from meshwright.base.files import read_document
from meshwright.cost.results import Term
from meshwright.cost.rl.engines import engine_name
from meshwright.spec.cluster import Device
from meshwright.spec.cost_constants import Factors
from meshwright.spec.profile import Profile
from meshwright.spec.rl_constants import HOST_BOUND

RL_FORMAT = "rl-constants/1"
SHIPPED_RL = Path(__file__).with_name("constants.json")


@cache
def shipped_rl() -> dict[str, Any]:
    """Return the fitted `factors`, and the `errors` and `spreads` of held-out estimates."""
    return read_document(SHIPPED_RL, RL_FORMAT)


def shipped_scopes(engine: str, backend: str, device: Device) -> dict[str, str]:
    """Return the scopes of the shipped factors that apply to a term, by their level."""
    named = {"engine": engine_name(engine), "backend": backend, "device": device.name}
    return {"all": "all"} | {level: f"{level}:{name}" for level, name in named.items() if name}


def profile_scope(device: Device) -> str:
    """Return the scope of a profile that holds what was learned from RL steps."""
    return "rl:cpu" if device.vendor == "cpu" else "rl"


def own_scopes(device: Device, shape: str) -> dict[str, str]:
    """Return the scopes of a profile that apply to a term, by their level.

    Part of what one job shows is its model's own, and does not carry over to other models.
    """
    return {"user": profile_scope(device), "model": f"{profile_scope(device)}:{shape}"}


def constants_of(term: Term) -> tuple[str, ...]:
    """Return the names of the factors on a term: its own, and those that it shares with others."""
    if not term.constant:
        return ()
    names = term.constant, f"rl_{term.phase.removesuffix('_s')}_time", "rl_time"
    return (*names, "rl_host") if term.constant in HOST_BOUND else names


def factor_on(term: Term, engine: str, device: Device, profile: Profile | None) -> float:
    shipped: Factors = shipped_rl()["factors"]
    scopes = [
        shipped.get(scope, {}) for scope in shipped_scopes(engine, term.backend, device).values()
    ]
    if profile:
        scopes += [profile.factors.get(s, {}) for s in own_scopes(device, term.shape).values()]
    factor = 1.0
    for name in constants_of(term):
        for scope in scopes:
            factor *= scope.get(name, 1.0)
    return factor

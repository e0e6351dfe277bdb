"""AReaL's strings for a backend and its degrees, such as `sglang:d4t2`, written and read."""

import re
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from meshwright.engines.shared import rl
from meshwright.engines.shared.syntax import Values
from meshwright.engines.shared.table import Formula, PlannedCall

SERVERS = ("sglang", "vllm")
_COMPONENT = re.compile(r"(?:([a-z]+)(?:\[(\w+)\])?[:.])?(\([^)]*\)|(?:[dtmpce]\d{1,9})+)")


class ArealBackend(NamedTuple):
    name: str
    degrees: Mapping[str, int]
    """By letter: d, t, p and c of attention, and e of the experts."""

    @property
    def gpus(self) -> int:
        return prod(self.degrees[letter] for letter in "dtpc")


def _degrees(text: str) -> dict[str, int]:
    # Up to release 0.3, the letter for tensor parallelism was m.
    found = re.findall(r"([dtpce])(\d{1,9})", text.replace("m", "t"))
    return {letter: int(size) for letter, size in found}


def _components(text: object) -> list[ArealBackend]:
    found = []
    for name, _, sizes in _COMPONENT.findall(str(text)):
        attention, _, experts = sizes.partition("|")
        degrees = dict.fromkeys("dtpce", 1) | _degrees(attention)
        degrees["e"] = _degrees(experts).get("e", degrees["e"])
        # A trainer without a name is FSDP, unless it has degrees that only Megatron has.
        usual = "megatron" if degrees["p"] > 1 or degrees["e"] > 1 else "fsdp"
        found.append(ArealBackend(name or usual, degrees))
    return found


def setting_of(section: str, given: Values) -> str:
    """Return the setting that states a section's backend: its own, or the older one for all."""
    own = f"{section}.backend"
    # Beside `allocation_mode`, a section's own once held only a name, such as `fsdp`.
    has_own = bool(_components(given.get(own)))
    return own if has_own or not given.get("allocation_mode") else "allocation_mode"


def stated_backend(section: str, given: Values) -> ArealBackend | None:
    """Return the backend of `rollout`, `actor`, `ref` or `critic`, if the settings state one."""
    components = _components(given.get(setting_of(section, given)))
    serves = section == "rollout"
    return next((each for each in components if (each.name in SERVERS) == serves), None)


def is_colocated(given: Values) -> bool:
    """Return whether the rollout runs on the actor's GPUs."""
    for section, target in (("rollout", "actor"), ("actor", "rollout")):
        strategy = [given.get(f"{section}.scheduling_strategy.{key}") for key in ("type", "target")]
        if strategy == ["colocation", target]:
            return True
    return "|" in re.sub(r"\(.*?\)", "", str(given.get("allocation_mode")))


def as_the_user_wrote(name: str, text: Formula, c: PlannedCall) -> Any:
    """Return a backend's string, in the user's own spelling if that means the same."""
    ours, theirs = text(c), c.given.get(name)
    return theirs if _components(theirs) == _components(ours) else ours


def uses_vllm(given: Values) -> bool:
    server = stated_backend("rollout", given)
    return server is not None and server.name == "vllm"


def trainer_text(c: PlannedCall) -> str:
    x = c.layout
    degrees = f"d{x.dp}p{x.pp}t{x.tp}" + (f"c{x.cp}" if x.cp > 1 else "")
    if x.zero == 3:
        return f"fsdp:{degrees}"
    if not c.model.experts:
        return f"megatron:{degrees}"
    tp = c.expert_tp
    return f"megatron:(attn:{degrees}|ffn:d{x.gpus // (x.pp * tp * x.ep)}p{x.pp}t{tp}e{x.ep})"


def server_text(c: PlannedCall) -> str:
    gpus, name = int(rl.server_gpus(c.layout)), "vllm" if uses_vllm(c.given) else "sglang"
    return f"{name}:d{c.layout.gpus // gpus}p{c.layout.pp}t{gpus // c.layout.pp}"


def allocation_mode(c: PlannedCall) -> str:
    """Return the older form of `rollout.backend` and `actor.backend`, which its launchers read."""
    return f"{server_text(c)}+{trainer_text(c.for_call(c.actor))}"

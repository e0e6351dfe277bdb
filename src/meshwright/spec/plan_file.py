"""`plan.json`: a plan with everything that a worker needs, so that none searches again."""

from dataclasses import asdict, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from meshwright.base.errors import InputError
from meshwright.base.files import read_document, write_document
from meshwright.spec.layout import LAYOUT_KEYS
from meshwright.spec.placement import Placement, Plan

FORMAT = "plan/1"

_hints = cache(get_type_hints)


def plan_as_json(plan: Plan) -> dict[str, Any]:
    """Return the document that `mw plan --json` prints and `plan.json` stores."""
    calls = {name: placement_as_json(call) for name, call in plan.calls.items()}
    derived = {"optimal": plan.optimal, "gap": plan.gap, "iteration_s": plan.iteration_s}
    return {"format": FORMAT, **derived, **asdict(plan), "calls": calls}


def placement_as_json(placement: Placement) -> dict[str, Any]:
    body = dict(vars(placement))
    layout = body.pop("layout")
    return {"gpus": layout.gpus, **vars(layout), **body}


def save_plan(plan: Plan, path: Path) -> None:
    write_document(path, FORMAT, plan_as_json(plan))


def load_plan(path: Path) -> Plan:
    body = read_document(path, FORMAT)
    try:
        calls = {
            name: {**call, "layout": {key: call[key] for key in LAYOUT_KEYS}}
            for name, call in body["calls"].items()
        }
        plan: Plan = _typed(Plan, {**body, "calls": calls})
        if sorted(plan.order) != sorted(plan.calls):
            raise ValueError("`order` does not name each call once")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"a damaged plan: {cause}", file=path, remedy="Write it again with `mw plan --out`."
        ) from None
    return plan


def _typed(kind: Any, value: Any) -> Any:
    """Rebuild our frozen types from JSON. pydantic would double the start-up of a cached plan."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):
        return None if value is None and type(None) in parts else _typed(parts[0], value)
    if origin is tuple:
        return tuple(_typed(parts[0], item) for item in value)
    if origin is dict:
        return {key: _typed(parts[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{k: _typed(t, value[k]) for k, t in _hints(kind).items() if k in value})
    accepted = (int, float) if kind is float else kind
    if not (value in parts if origin is Literal else isinstance(value, accepted)):
        raise ValueError(f"{value!r} is no {getattr(kind, '__name__', kind)}")
    return value

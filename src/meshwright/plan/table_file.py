"""Reading a user's own cost table, `cost-table/1`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.base.errors import InputError, nearest
from meshwright.base.files import read_document
from meshwright.cost.layouts import Ints, Layouts
from meshwright.plan import table as limits
from meshwright.plan.table import CostTable, Rows, TableCall
from meshwright.spec.flow import MAX_CALLS
from meshwright.spec.flows import dependency_order

FORMAT = "cost-table/1"

_COLUMNS = {
    "gpus": (1, limits.MAX_GPUS),
    "align": (1, limits.MAX_GPUS),
    "dp": (1, limits.MAX_GPUS),
    "tp": (1, limits.MAX_GPUS),
    "pp": (1, limits.MAX_GPUS),
    "time_us": (0, limits.MAX_TIME_US),
    "static_bytes": (0, limits.MAX_BYTES),
    "active_bytes": (0, limits.MAX_BYTES),
}
_TABLE_KEYS = (
    *("name", "note", "gpus", "gpus_per_node", "memory_bytes", "iterations", "models", "move"),
    *("layout_columns", "calls"),
)
_CALL_KEYS = ("name", "note", "model", "kind", "after", "after_previous", "weights_from", "layouts")


def read_table(path: Path) -> CostTable:
    """Return the cost table in a `cost-table/1` JSON file."""
    body = read_document(path, FORMAT)
    try:
        return parse_table(body)
    except InputError as error:
        raise InputError(error.message, file=path, remedy=error.remedy) from None


def parse_table(body: dict[str, Any]) -> CostTable:
    """Check a table's JSON object and return the table."""
    _object(body, "the table", ("format", *_TABLE_KEYS))
    columns = _names(body.get("layout_columns", list(_COLUMNS)), "layout_columns", list(_COLUMNS))
    if sorted(columns) != sorted(_COLUMNS):
        raise InputError(f"layout_columns must name each of {', '.join(_COLUMNS)} once")
    written = body.get("calls")
    if not isinstance(written, list) or not 1 <= len(written) <= MAX_CALLS:
        raise InputError(f"calls must be a list of 1 to {MAX_CALLS} calls")
    names: list[str] = []
    for number, call in enumerate(written, 1):
        name = _object(call, f"call {number}", _CALL_KEYS).get("name")
        if not isinstance(name, str) or not name or name in names:
            raise InputError(f"call {number} needs a name of its own, not {_shown(name)}")
        names.append(name)
    models = _object(body.get("models", {}), "models")
    calls = {call["name"]: _call(call, names, models, columns) for call in written}
    order = dependency_order({name: call.after for name, call in calls.items()})
    moves = any(call.weights_from for call in calls.values())
    free = {"latency_us": 0, "bytes_per_us": 1}
    move = _object(body.get("move", {} if moves else free), "move", tuple(free))
    table = CostTable(
        calls=tuple(calls[name] for name in order),
        gpus=_whole(body, "gpus", 1, limits.MAX_GPUS),
        gpus_per_node=_whole(body, "gpus_per_node", 1, limits.MAX_GPUS),
        memory_bytes=_whole(body, "memory_bytes", 1, limits.MAX_BYTES),
        iterations=_whole(body, "iterations", 1, limits.MAX_ITERATIONS),
        move_latency_us=_whole(move, "latency_us", 0, limits.MAX_TIME_US, "move."),
        move_bytes_per_us=_whole(move, "bytes_per_us", 1, limits.MAX_BYTES, "move."),
    )
    for call in table.calls:
        if call.weights_from and call.weight_bytes // table.move_bytes_per_us > limits.MAX_TIME_US:
            raise InputError(f"moving {call.name}'s weights takes over {limits.MAX_TIME_US:,} us")
    return table


def _call(
    call: dict[str, Any], names: list[str], models: dict[str, Any], columns: tuple[str, ...]
) -> TableCall:
    name, source, model = call["name"], call.get("weights_from"), call.get("model")
    weight_bytes = 0
    if source is not None:
        _names([source], f"{name}: weights_from", names)
        if source == name:
            raise InputError(f"{name} takes its weights from itself", remedy="Write null instead.")
    if source is not None or (models and model is not None):
        _names([model], f"{name}: model", list(models))
        entry = _object(models[str(model)], f"models.{model}")
        weight_bytes = _whole(entry, "weight_bytes", 0, limits.MAX_BYTES, f"models.{model}.")
    return TableCall(
        name,
        _rows(call.get("layouts"), name, columns),
        _names(call.get("after", []), f"{name}: after", names),
        _names(call.get("after_previous", []), f"{name}: after_previous", names),
        source,
        weight_bytes,
    )


def _rows(rows: Any, name: str, columns: tuple[str, ...]) -> Rows:
    if not isinstance(rows, list) or not rows:
        raise InputError(f"{name} has no layouts", remedy="Give it at least one row.")
    cells = dict(zip(columns, _cells(rows, name, columns).T.copy(), strict=True))
    layouts = Layouts.with_defaults(dp=cells["dp"], tp=cells["tp"], pp=cells["pp"])
    for row in np.flatnonzero(layouts.gpus != cells["gpus"])[:1]:
        x = layouts.row(row)
        raise InputError(
            f"{name}, row {row + 1}: dp {x.dp} x tp {x.tp} x pp {x.pp} = {x.gpus}, "
            f"not {cells['gpus'][row]} GPUs"
        )
    keys = (layouts.gpus * (limits.MAX_GPUS + 1) + layouts.tp) * (limits.MAX_GPUS + 1) + layouts.pp
    order = np.argsort(keys, kind="stable")
    for at in np.flatnonzero(np.diff(keys[order]) == 0)[:1]:
        raise InputError(
            f"{name}: rows {order[at] + 1} and {order[at + 1] + 1} have the same dp, tp and pp",
            remedy="A plan names a row by these three, so keep one.",
        )
    return Rows(
        layouts, cells["align"], cells["time_us"], cells["static_bytes"], cells["active_bytes"]
    )


def _cells(rows: list[Any], name: str, columns: tuple[str, ...]) -> Ints:
    """Check all rows at once, and go cell by cell only to name a fault."""
    if all(type(row) is list and len(row) == len(columns) for row in rows) and {
        type(cell) for row in rows for cell in row
    } == {int}:
        cells = np.array(rows)
        least, most = np.array([_COLUMNS[column] for column in columns]).T
        if ((cells >= least) & (cells <= most)).all():
            return cells
    checked = []
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}: "
        if not isinstance(row, list) or len(row) != len(columns):
            raise InputError(f"{where}expected [{', '.join(columns)}], found {_shown(row)}")
        named = dict(zip(columns, row, strict=True))
        checked.append([_whole(named, column, *_COLUMNS[column], where) for column in columns])
    return np.array(checked, np.int64)


def _whole(holder: dict[str, Any], key: str, least: int, most: int, where: str = "") -> int:
    if key not in holder:
        raise InputError(f"{where}{key} is missing")
    value = holder[key]
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise InputError(
            f"{where}{key} is {_shown(value)}",
            remedy=f"It must be a whole number from {least} to {most:,}.",
        )
    return int(value)


def _object(value: Any, what: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be an object, not {_shown(value)}")
    for key in value if keys else ():
        if key not in keys:
            raise InputError(f"{what} has the unknown key {key!r}", remedy=nearest(key, keys))
    return value


def _names(value: Any, what: str, valid: list[str]) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise InputError(f"{what} must be a list of names, not {_shown(value)}")
    for name in value:
        if name not in valid:
            raise InputError(
                f"{what} names {_shown(name)}, which does not exist",
                remedy=nearest(str(name), valid),
            )
    return tuple(value)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."

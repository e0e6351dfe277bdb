"""Rows and formulas that the tables of the RL engines have in common."""

from collections.abc import Callable
from math import floor
from typing import Any

from meshwright.engines.shared import table
from meshwright.engines.shared.rl import GENERATOR
from meshwright.engines.shared.table import PlannedCall, SettingRow, SettingsTable, default, reads
from meshwright.spec.regimes import stated_regime

SAVE_EVERY = 20
"""The steps between checkpoints, for an engine that saves none unless it is asked to."""
# A server needs room beside its share for the weights that arrive, and for its communicators.
MOST_SERVER_PERCENT = 85
_USABLE_SHARE = 0.92


def first_given(c: PlannedCall, *names: str) -> Any:
    """Return the first of these settings that has a value, or else the default of the first."""
    return c.setting(next((name for name in names if c.given.get(name) is not None), names[0]))


def setting_or(c: PlannedCall, name: str, usual: Any) -> Any:
    """Return a setting whose default is `usual`, which may depend on other settings."""
    value = c.setting(name)
    return usual if value is None else value


def read_as(name: str, quantity: str, convert: Callable[[Any], Any] = lambda v: v) -> SettingRow:
    """Return a row that reads `quantity` from one setting, where that has a value."""
    return reads(quantity, lambda c: None if c.setting(name) is None else convert(c.setting(name)))


def without(rows: SettingsTable, *names: str) -> SettingsTable:
    """Return `rows`, less those for the named settings."""
    return tuple(row for row in rows if not (row.names and row.names[0] in names))


def generates(c: PlannedCall) -> bool:
    return c.has(GENERATOR)


def fully_async(c: PlannedCall) -> bool:
    return c.flow.asynchronous and stated_regime(c.call, True) == "async"


def one_step_off(c: PlannedCall) -> bool:
    return c.flow.asynchronous and not fully_async(c)


def staleness(c: PlannedCall) -> float:
    """Return how many steps the rollout may run ahead of the trainer."""
    return int(c.flow.asynchronous) if c.call.staleness is None else c.call.staleness


def interrupts(c: PlannedCall) -> bool:
    """Return whether new weights interrupt the responses that are under way."""
    return fully_async(c) if c.call.partial_rollout is None else c.call.partial_rollout


def recomputes_logprobs(c: PlannedCall) -> bool:
    return c.call.recompute_logprobs is not False


def after_trainer(c: PlannedCall) -> int:
    """Return the first GPU of servers that follow the training processes."""
    return c.for_call(c.actor).layout.gpus


def micro_batch_tokens(c: PlannedCall) -> int:
    """Return the most tokens in a micro-batch, over all ranks of a context-parallel group."""
    if c.call.token_budget:
        return c.call.token_budget * c.layout.cp
    return c.layout.micro_batch * c.call.seq_len


def running_per_server(c: PlannedCall) -> int:
    """Return the most sequences that one inference server generates at once."""
    return c.layout.micro_batch * c.server_replicas


def server_degree(c: PlannedCall, key: str, gpus: int, replicas: int, ep: int) -> int:
    """Return the tp or ep of a server whose attention is data-parallel over `replicas`.

    Without expert parallelism such a server still cuts its MLPs over all of its GPUs.
    """
    if not c.model.experts:
        return gpus if key == "tp" else 1
    if key == "tp":
        return max(gpus // replicas, 1)
    return gpus if replicas > 1 else ep


def server_share(c: PlannedCall) -> float:
    """Return the share of a GPU for a server's weights and KV cache.

    A plan that states none gives it all that the other calls leave free while it runs.
    """
    if c.layout.memory_percent:
        return c.layout.memory_percent / 100
    own = c.planned.plan.calls[c.call.name]
    others = (p for p in c.planned.plan.calls.values() if p is not own and p.span == own.span)
    held = sum(p.static_bytes for p in others) / c.cluster.device.memory_bytes
    return min(max(floor(100 * (_USABLE_SHARE - held)), 1), MOST_SERVER_PERCENT) / 100


def share_rows(name: str) -> SettingsTable:
    """Return the rows for a generator's share of memory, under the setting's whole name."""
    percent = read_as(name, "layout.memory_percent", lambda share: round(100 * float(share)))
    return default(name, server_share), percent


def cache_rows(name: str, fp8: str = "fp8") -> SettingsTable:
    """Return the rows for the KV cache's precision. `fp8` is the server's word for it."""
    return (
        default(name, fp8, when=lambda c: c.call.kv_cache_dtype == "fp8"),
        read_as(name.lstrip("+"), "call.kv_cache_dtype", precision),
    )


def precision(text: object) -> str:
    """Return which of our two precisions of a rollout a server's setting stands for."""
    return "fp8" if "fp8" in str(text).lower() else "bf16"


def steady_routing(name: str) -> SettingRow:
    """Return the row that keeps Megatron from moving the experts' bias, and so the routing."""
    return default(name, 0.0, when="model.experts")


def dispatcher_rows(kind: str, deepep: str) -> SettingsTable:
    """Return the rows for Megatron's `moe_token_dispatcher_type` and `moe_enable_deepep`."""

    def stated(c: PlannedCall) -> str | None:
        return "deepep" if c.setting(kind.lstrip("+")) == "flex" else None

    return table.where(
        "model.experts",
        reads("call.dispatcher", stated),
        *table.where(
            lambda c: c.call.dispatcher == "deepep" and c.layout.ep > 1,
            default(kind, "flex"),
            default(deepep, True),
            table.note("It needs the deep_ep package; `dispatcher: alltoall` does not."),
        ),
    )

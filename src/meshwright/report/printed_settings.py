"""Adding to a log's records the config that an RL engine printed, or the command that it echoes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.base.errors import InputError
from meshwright.measure.log import Log

_MARKS = {
    "torchtitan": b" device mesh with ",
    "maxtext": b"Config param ",
    "hf-trainer": b"Instantaneous batch size per device",
}
_MARKED_BYTES = 1 << 20


def with_printed_settings(log: Log, path: Path) -> Log:
    """Return the log with its settings, for comparisons, and with the batch that they give."""
    if log.settings or not (log.records and log.dialect):
        return log
    if log.dialect.name not in ("verl", "slime", "nemo-rl"):
        return log
    values = _values(path)
    counts = {"actor_rollout_ref.rollout.n": "1", "trainer.nnodes": "1"} | values
    steps = log.records.columns
    # Early releases of verl count no tokens, from which these would follow.
    batch = _product(counts, "data.train_batch_size", "actor_rollout_ref.rollout.n")
    gpus = _product(counts, "trainer.nnodes", "trainer.n_gpus_per_node")
    if "tokens" not in steps:
        length = steps.get("mean_prompt_len") + steps.get("mean_response_len")
        ones = np.ones(len(steps))
        steps = steps.filled(global_batch=batch * ones, tokens=batch * length, gpus=gpus * ones)
    return replace(log, records=replace(log.records, columns=steps), settings=values)


def prints_settings(log: Log, path: Path) -> bool:
    """Return whether a log's file is likely to hold its job's settings. Only its start is read."""
    if not (log.dialect and path.is_file()):
        return False
    if log.settings or log.dialect.name == "areal":
        return True
    mark = _MARKS.get(log.dialect.name)
    with path.open("rb") as file:
        return mark is not None and mark in file.read(_MARKED_BYTES)


def _product(values: dict[str, str], first: str, second: str) -> float:
    """Return the product of two counts, or NaN if either is not known."""
    counts = values.get(first, ""), values.get(second, "")
    usable = all(count.isascii() and count.isdecimal() and len(count) < 9 for count in counts)
    usable = usable and all(map(int, counts))
    return float(counts[0]) * float(counts[1]) if usable else np.nan


def _values(path: Path) -> dict[str, str]:
    from meshwright.engines.reading.logs import read_logged_settings

    values: dict[str, Any] = {}
    with suppress(InputError):  # The figures stand without the settings.
        logged = read_logged_settings(path)
        if logged and logged.settings:
            values = {name: setting.value for name, setting in logged.settings.items()}
        elif logged and logged.reading and logged.reading.commands:
            settings = logged.reading.commands[-1].settings
            values = {each.key: each.text or each.value for each in settings}
    return {name: str(value)[:200] for name, value in values.items()}

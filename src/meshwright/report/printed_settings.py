"""Adding to a log's records the config that an RL engine printed, or the command that it echoes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.base.errors import InputError
from meshwright.measure.log import Log


def with_printed_settings(log: Log, path: Path) -> Log:
    """Return the log with its settings, for comparisons, and with the batch that they give."""
    if log.settings or not (log.records and log.dialect):
        return log
    if log.dialect.name not in ("verl", "slime", "nemo-rl"):
        return log
    values = _values(path)
    records, steps = log.records, log.records.columns
    # Early releases of verl count no tokens, from which the batch would follow.
    prompts = values.get("data.train_batch_size", "")
    samples = values.get("actor_rollout_ref.rollout.n", "1")
    if "global_batch" not in steps and all(
        n.isdecimal() and len(n) < 9 for n in (prompts, samples)
    ):
        batch = np.broadcast_to(float(prompts) * float(samples), len(steps))
        length = steps.get("mean_prompt_len") + steps.get("mean_response_len")
        records = replace(records, columns=steps.filled(global_batch=batch, tokens=batch * length))
    return replace(log, records=records, settings=values)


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

"""The flags of `mw plan` that describe a whole run: its length, its deadline and its failures."""

import re
from typing import Any

import click

from meshwright.base.errors import InputError
from meshwright.base.units import parse_count, parse_duration
from meshwright.cli.job_options import Command, Real
from meshwright.runs.budget import LLAMA_3_FAILURE_RATE, Budget

_CONDITIONS = {
    "failure_rate": "--failure-rate",
    "checkpoint_s": "--checkpoint-time",
    "restart_s": "--restart-time",
}


def _deadline_s(text: str) -> float:
    # A bare number would mean seconds, which nobody intends here.
    if not re.search("[a-z:]", text.lower()):
        raise ValueError(f"{text!r} has no unit; write 30d, 2w or 36h")
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be longer than 0")
    return seconds


_OPTIONS = (
    click.option(
        "--tokens",
        type=parse_count,
        metavar="N",
        help="The run's length in tokens, such as 1T, 300B or 1.5e12.",
    ),
    click.option("--steps", type=parse_count, metavar="N", help="The run's length in steps."),
    click.option(
        "--deadline",
        "deadline_s",
        type=_deadline_s,
        metavar="TIME",
        help="Find the fewest GPUs that end the run in this time, such as 30d. --gpus limits them.",
    ),
    click.option(
        "--failure-rate",
        type=Real(0, 10**6),
        metavar="X",
        help=f"Failures per 1,000 GPU days. By default {LLAMA_3_FAILURE_RATE}, as in Llama 3's "
        "pretraining.",
    ),
    click.option(
        "--checkpoint-time",
        "checkpoint_s",
        type=parse_duration,
        metavar="TIME",
        help="How long training stops for a checkpoint. By default it follows from its size.",
    ),
    click.option(
        "--restart-time",
        "restart_s",
        type=parse_duration,
        metavar="TIME",
        help="The time from a failure until training runs again. By default 10m.",
    ),
)


def budget_options(command: Command) -> Command:
    """Add `deadline_s`, and the options that `take_budget` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_budget(
    flags: dict[str, Any], price: float | None, deadline_s: float | None
) -> Budget | None:
    """Remove a budget's options from `flags`, and return the budget if they give a length."""
    values = {name: flags.pop(name) for name in ("tokens", "steps", *_CONDITIONS)}
    given = {name: value for name, value in values.items() if value is not None}
    if "tokens" in given or "steps" in given:
        return Budget(**given, price=price)
    if given or deadline_s:
        flag = "--deadline" if deadline_s else _CONDITIONS[next(iter(given))]
        raise InputError(f"{flag} needs the run's length", remedy="Add --tokens 1T, or --steps.")
    return None

"""The options that say how to read a log, shared by `mw report` and `mw gate`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from meshwright.measure.dialects import choose_dialect
from meshwright.measure.metrics import Steps

LOG_SECTIONS = {"Reading the log": "--warmup --window --last-step --dialect --pattern --role"}


def _window(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    first, colon, last = text.partition(":")
    try:
        window = float(int(first or 0)), float(int(last) if last else "inf")
    except (ValueError, OverflowError):
        window = (1, 0)
    if not colon or window[0] > window[1]:
        raise click.BadParameter(f"{text!r} is not a range of steps, such as 101:200 or 101:")
    return window


def log_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the parameter `options`, for `load_report`."""

    @click.option(
        "--warmup",
        type=click.IntRange(0),
        metavar="N",
        help="Leave out the first N logged steps. By default the warm-up is detected.",
    )
    @click.option(
        "--window",
        callback=_window,
        metavar="FIRST:LAST",
        help="Measure only these steps, such as 101:200. By default all.",
    )
    @click.option(
        "--last-step",
        type=click.IntRange(0),
        metavar="N",
        help="The step at which the job was meant to end. By default what its log says.",
    )
    @click.option(
        "--dialect", metavar="ENGINE", help="The engine that wrote the log. By default detected."
    )
    @click.option(
        "--pattern",
        metavar="REGEX",
        help="A regular expression for your own step lines, with groups such as (?P<step>...).",
    )
    @click.option(
        "--role", metavar="ROLE", help="The recipe's role to measure. By default the main one."
    )
    @wraps(function)
    def command(**given: Any) -> None:
        options = {
            "which": Steps(given.pop("warmup"), given.pop("window"), given.pop("last_step")),
            "dialect": choose_dialect(given.pop("dialect"), given.pop("pattern")),
            "role": given.pop("role"),
        }
        function(options=options, **given)

    return command

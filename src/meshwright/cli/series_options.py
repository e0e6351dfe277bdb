"""What `mw sweep` and `mw fit` share: their options, interruption and output."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.base.errors import InputError
from meshwright.cli.documents import FOLDER, OUTPUT, check_outputs, csv_option, write_output
from meshwright.cli.output import json_option, notice, print_json
from meshwright.cli.recipe_options import RECIPE_SECTIONS, recipe_options

if TYPE_CHECKING:
    from meshwright.experiments.sweeps.series import Series
    from meshwright.views.sweep_table import SeriesResult

SERIES_SECTIONS = {
    "Order of the jobs": "--concurrency --largest-first",
    "Output": "--out --csv --html --json",
    **RECIPE_SECTIONS,
}


def series_options(function: Callable[..., SeriesResult | None]) -> Callable[..., None]:
    """Call a command with `source`, `options`, `dry_run` and `cancel`, and show what it returns."""

    @recipe_options
    @click.option("--out", type=FOLDER, help="Where to make the runs. By default ./runs.")
    @click.option("--dry-run", is_flag=True, help="Check and list the jobs, and start nothing.")
    @click.option("--largest-first", is_flag=True, help="Start the jobs with the most nodes first.")
    @click.option(
        "-j",
        "--concurrency",
        type=click.IntRange(1),
        metavar="N",
        help="The most jobs queued or running at once. By default as many as have room.",
    )
    @click.option("--fresh", is_flag=True, help="Run everything again, ignoring earlier results.")
    @click.option("--cancel", is_flag=True, help="Cancel the queued and running jobs.")
    @csv_option("Write the results as CSV; without a file, to standard output.")
    @click.option("--html", type=OUTPUT, help="Write the results as a web page.")
    @json_option
    @wraps(function)
    def command(
        recipe: Path,
        overrides: tuple[str, ...],
        options: dict[str, Any],
        csv: Path | None,
        html: Path | None,
        as_json: bool,
        **given: Any,
    ) -> None:
        from meshwright.experiments.sweeps.series import Options
        from meshwright.recipe.load import read_recipe

        check_outputs([csv, html], [recipe], as_json)
        if given["cancel"] and given["fresh"]:
            raise InputError("--cancel and --fresh exclude each other")
        read_only = any(given.get(flag) for flag in ("dry_run", "cancel", "predict", "status"))
        source = read_recipe(recipe, overrides, **options)
        # A far side knows its own runs, so their recipe need not compile on this machine.
        asks_far_side = source.ssh_host() and (given["cancel"] or given.get("status"))
        rehearsal = read_only and not asks_far_side
        order: Any = "largest" if given.pop("largest_first") else None
        chosen = Options(
            given.pop("out"), order, given.pop("concurrency"), given.pop("fresh"), rehearsal, notice
        )
        try:
            result = function(source=source, options=chosen, **given)
        except KeyboardInterrupt:
            notice("\nJobs in flight go on: the same command adopts them, and --cancel stops them.")
            sys.exit(130)
        if result is not None:
            _show(result, csv, html, as_json, stored=not read_only)
        elif as_json:
            print_json({})

    return command


def cancel_all(series: Series) -> None:
    from meshwright.experiments.sweeps.runner import cancel_series

    notice(f"cancelled {cancel_series(series)} job(s)")


def _show(
    result: SeriesResult, csv: Path | None, html: Path | None, as_json: bool, stored: bool
) -> None:
    from meshwright.views import sweep_table as views

    if stored:
        from meshwright.views.sweep_page import store_results

        store_results(result)
    if csv:
        write_output(csv, views.results_csv(result))
    if html:
        from meshwright.views.sweep_page import results_page

        write_output(html, results_page(result))
    if as_json:
        print_json(result.as_json())
    elif "-" not in (str(csv), str(html)):
        click.echo(views.results_text(result))
    if stored:
        notice(f"results: {result.folder}")
    sys.exit(0 if result.succeeded else 1)

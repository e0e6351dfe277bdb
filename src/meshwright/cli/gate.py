"""`mw gate`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from meshwright.base.errors import InputError
from meshwright.base.units import parse_share
from meshwright.cli.documents import FILE, OUTPUT, check_outputs, write_output
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.log_options import LOG_SECTIONS, log_options
from meshwright.cli.output import json_option, notice, print_json
from meshwright.measure.gate import Limits
from meshwright.measure.metrics import Steps
from meshwright.report import gating
from meshwright.report.load import load_report, require_content
from meshwright.views import gate_text


@click.command(
    "gate",
    cls=HelpCommand,
    examples=[
        "mw gate good.log --save baseline.json",
        "mw gate new.log --baseline baseline.json --step-time 3% --junit gate.xml",
    ],
    sections={
        "Baseline": "--baseline --save-baseline",
        "Limits": "--step-time --memory --loss --evaluation --min-steps",
        **LOG_SECTIONS,
        "Output": "--junit --markdown --html --json",
    },
)
@click.argument("source", required=False, metavar="[RUN_OR_LOG]")
@click.option(
    "--baseline",
    metavar="SOURCE",
    help="A run, log or saved baseline to compare with. By default what the recipe names.",
)
@click.option(
    "--step-time",
    type=parse_share,
    metavar="SHARE",
    help="How much slower a step may be, beyond noise. By default 5%.",
)
@click.option(
    "--memory",
    type=parse_share,
    metavar="SHARE",
    help="How much higher peak memory may be. By default 10%.",
)
@click.option(
    "--loss",
    type=parse_share,
    is_flag=False,
    flag_value="1%",
    metavar="[SHARE]",
    help="Compare the loss too, allowing this difference, or 1% without a value.",
)
@click.option(
    "--evaluation",
    type=parse_share,
    is_flag=False,
    flag_value="2%",
    metavar="[SHARE]",
    help="Fail if the last held-out loss or reward is worse by this, or by 2% without a value.",
)
@click.option(
    "--min-steps",
    type=click.IntRange(1),
    metavar="N",
    help="The fewest steps that the run must have. By default half the baseline's, from 5 to 50.",
)
@log_options
@click.option(
    "--save", "--save-baseline", type=FILE, help="Save the run as a baseline if it passes."
)
@click.option("--junit", type=OUTPUT, help="Write the checks as JUnit XML.")
@click.option("--markdown", type=OUTPUT, help="Write the checks as Markdown.")
@click.option("--html", type=OUTPUT, help="Write the verdict as one self-contained page.")
@json_option
def command(
    source: str | None,
    baseline: str | None,
    options: dict[str, Any],
    save: Path | None,
    junit: Path | None,
    markdown: Path | None,
    html: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Check a run against a baseline, as a CI step does.

    The exit status is 1 if the run crashed, got slower or took more memory. Without RUN_OR_LOG, the
    latest run is checked.
    """
    check_outputs([junit, markdown, html], [source, baseline], as_json)
    report, limits = load_report(source, **options), Limits()
    if report.run is None and not report.summary.steps:
        require_content(report)
    if not baseline and not save and report.run and (stated := gating.recipe_gate(report.run)):
        baseline, limits = str(stated[0]), stated[1]
        if options["which"] == Steps():
            options["which"] = stated[2]
            report = load_report(report.run, **options)
    if not (baseline or save):
        raise InputError(
            "there is no baseline", remedy="Give --baseline, or make one with --save FILE."
        )
    document: dict[str, Any] = {"passed": True}
    if baseline:
        limits = replace(limits, **{key: x for key, x in given.items() if x is not None})
        verdict = gating.gate_report(
            report, baseline, limits, dialect=report.own_pattern, role=options["role"]
        )
        document = gate_text.verdict_json(verdict)
        if junit:
            write_output(junit, gate_text.verdict_junit(verdict))
        if markdown:
            write_output(markdown, gate_text.verdict_markdown(verdict))
        if html:
            from meshwright.views.gate_page import gate_page

            write_output(html, gate_page(verdict))
        stdout_taken = as_json or "-" in map(str, (junit, markdown, html))
        click.echo(gate_text.verdict_text(verdict), err=stdout_taken)
    if save and document["passed"]:
        gating.save_baseline(report, save)
        notice(f"saved the baseline {save}")
    if as_json:
        print_json(document)
    sys.exit(0 if document["passed"] else 1)

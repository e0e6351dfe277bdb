"""`mw report`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.base.errors import InputError
from meshwright.cli.documents import OUTPUT, check_outputs, csv_option, write_output
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.log_options import LOG_SECTIONS, log_options
from meshwright.cli.output import json_option, notice, print_json
from meshwright.measure.work import Work
from meshwright.report.load import Report, load_report, require_content
from meshwright.report.printed_settings import prints_settings
from meshwright.views import comparison_text, run_text

if TYPE_CHECKING:
    from meshwright.experiments.advice.job_advice import JobAdvice

_COUNT = click.IntRange(1, 10**9)


@click.command(
    "report",
    cls=HelpCommand,
    examples=[
        "mw report",
        "mw report train.log.gz --html page.html",
        "mw report runs/a runs/b old.log",
    ],
    sections={
        "Output": "--html --csv --steps-csv --track --json",
        "What the log does not say, for throughput and MFU": "--model --device --gpus --seq-len "
        "--global-batch --lora-rank",
        **LOG_SECTIONS,
    },
)
@click.argument("sources", nargs=-1, metavar="[RUN_OR_LOG]...")
@log_options
@click.option("--model", metavar="MODEL", help="The model's name, Hub id or folder.")
@click.option("--device", metavar="DEVICE", help="The kind of GPU, such as h100.")
@click.option("--gpus", type=_COUNT, metavar="N", help="How many GPUs the job had.")
@click.option("--seq-len", type=_COUNT, metavar="N", help="Tokens per sequence.")
@click.option("--global-batch", "--batch", type=_COUNT, metavar="N", help="Sequences per step.")
@click.option(
    "--lora-rank", type=_COUNT, metavar="N", help="The rank of the LoRA adapters, if any."
)
@click.option("--html", type=OUTPUT, help="Write the report as a self-contained web page.")
@csv_option("Write a CSV row per run or log; without a file, to standard output.")
@click.option("--steps-csv", type=OUTPUT, help="Write a CSV row per step.")
@click.option(
    "--track",
    multiple=True,
    type=click.Choice(["tensorboard", "wandb"]),
    help="Send the steps to TensorBoard or Weights & Biases.",
)
@json_option
def command(
    sources: tuple[str, ...],
    options: dict[str, Any],
    html: Path | None,
    csv: Path | None,
    steps_csv: Path | None,
    track: tuple[str, ...],
    as_json: bool,
    **job: Any,
) -> None:
    """Measure a run or any engine's log: step time, throughput, memory, and why it failed.

    Several are compared. A log may be gzipped, and `-` is standard input. With no argument, the
    latest run is measured.
    """
    check_outputs([html, csv, steps_csv], sources, as_json)
    if steps_csv and len(sources) > 1:
        raise InputError("--steps-csv takes one run or log at a time")
    work = _work(**job)
    reports = [load_report(source, work=work, **options) for source in sources or (None,)]
    for report in reports:
        require_content(report)
    advice = _advice(reports[0], job) if len(reports) == 1 else None
    if advice:
        reports = [replace(reports[0], plan=advice.predicted)]
    if html:
        write_output(html, _page(reports, advice))
    if csv:
        write_output(csv, comparison_text.summaries_csv(reports))
    if steps_csv:
        from meshwright.views.steps_csv import steps_csv as rows

        write_output(steps_csv, "".join(rows(reports[0])))
    for report in reports if track else ():
        _track(report, track)
    one = reports[0] if len(reports) == 1 else None
    if as_json and one:
        print_json(one.as_json() | ({"advice": advice.summary_json()} if advice else {}))
    elif as_json:
        runs = [report.as_json() for report in reports]
        print_json({"runs": runs, "differences": comparison_text.differences(reports)})
    elif "-" not in map(str, (html, csv, steps_csv)):
        click.echo(run_text.report_text(one) if one else comparison_text.comparison_text(reports))
        if advice:
            from meshwright.views.advice_text import advice_text

            click.echo(f"\n{advice_text(advice)}")


def _advice(report: Report, job: dict[str, Any]) -> "JobAdvice | None":
    """Return the advice for a bare log, if it prints its job's settings."""
    if report.run or not prints_settings(report.log, Path(report.name)):
        return None
    from meshwright.experiments.advice.advising import advise_on_report

    return advise_on_report(report, **job)


def _page(reports: list[Report], advice: "JobAdvice | None") -> str:
    from meshwright.views.run_page import report_page

    if advice is None:
        return report_page(reports)
    from meshwright.views.advice_page import advice_sections

    return report_page(reports, advice_sections(advice))


def _work(model: str | None, device: str | None, **counts: Any) -> Work:
    if not (model or device):
        return Work(**counts)
    from meshwright.spec.catalogue import resolve_model
    from meshwright.spec.devices import find_device

    found = Work(
        resolve_model(model) if model else None, device=find_device(device) if device else None
    )
    return found.over(Work(**counts))


def _track(report: Report, names: tuple[str, ...]) -> None:
    from meshwright.report.track import Tracking

    folder, options = (report.run.path, {}) if report.run else (Path(), {"folder": "tensorboard"})
    tracking = Tracking(names, folder, options, notice)
    tracking.update(report)
    tracking.close()

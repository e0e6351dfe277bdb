"""`mw calibrate`."""

from dataclasses import asdict
from pathlib import Path

import click

from meshwright.base.errors import InputError
from meshwright.base.files import check_destination
from meshwright.cli.documents import FILE
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, notice, print_result
from meshwright.experiments.calibrating import calibrate_from
from meshwright.experiments.calibration.probing import (
    probe_machine,
    probed_description,
    probed_profile,
)
from meshwright.spec.profile import load_profile, save_profile
from meshwright.views.calibration_text import calibration_text, rates_text


@click.command(
    "calibrate",
    cls=HelpCommand,
    examples=[
        "mw calibrate job1.log job2.log --device h100 --out profile.json",
        "mw calibrate runs/* measured.csv --out profile.json",
        "mw calibrate --probe --out this-machine.json",
        "mw plan --model llama-3-8b --profile profile.json",
    ],
    sections={"What the logs do not say": "--device --model --gpus"},
)
@click.argument("sources", nargs=-1, metavar="[LOG_RUN_OR_CSV]...")
@click.option("--out", type=FILE, required=True, help="Where to store the profile. Required.")
@click.option("--probe", is_flag=True, help="Benchmark this machine first. It needs torch.")
@click.option(
    "--device", metavar="DEVICE", help="The GPU of the logs, or of --probe. By default detected."
)
@click.option("--model", metavar="MODEL", help="The model, if the logs name only a local folder.")
@click.option(
    "--gpus", type=click.IntRange(1, 10**7), metavar="N", help="How many GPUs the jobs had."
)
@click.option("--profile", type=FILE, help="Start from this profile, not from the defaults.")
@json_option
def command(
    sources: tuple[str, ...],
    out: Path,
    probe: bool,
    device: str | None,
    model: str | None,
    gpus: int | None,
    profile: Path | None,
    as_json: bool,
) -> None:
    """Fit the cost model to your own runs, so that estimates match your cluster.

    It reads logs, runs and CSV tables of measurements, and writes a profile for --profile.
    """
    if not (sources or probe):
        raise InputError(
            "there is nothing to calibrate on", remedy="Name logs or runs, or give --probe."
        )
    check_destination(out, "profile")
    current = load_profile(profile) if profile else None
    document: dict[str, object] = {"profile": str(out)}
    texts = []
    if probe:
        rates = probe_machine(device)
        current = probed_profile(rates, current)
        named = {"device": rates.device.name, "description": probed_description(rates)}
        document["probe"] = asdict(rates) | named
        texts.append(rates_text(rates))
    if sources:
        found = calibrate_from(
            sources, current, notice, device=None if probe else device, model=model, gpus=gpus
        )
        current = found.profile
        document |= {"errors": current.errors, "errors_before": found.errors_before}
        texts.append(calibration_text(found))
    if current:
        save_profile(current, out)
        document |= {"runs": current.runs, "factors": current.factors}
    print_result(as_json, document, "\n\n".join(texts))
    notice(f"Wrote {out}. Use it with --profile, or as `profile:` in a recipe or site file.")

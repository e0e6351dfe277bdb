"""`mw score`."""

import os
import sys
from dataclasses import asdict
from typing import Any

import click

from meshwright.agent.leases import Lender, find_pool, listed_devices
from meshwright.base.errors import InputError
from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, notice, print_result
from meshwright.compile.machine import present_devices
from meshwright.engines.builtin.settings import parse_settings
from meshwright.engines.evolve.scoring import score_programs
from meshwright.engines.evolve.settings import Evaluation
from meshwright.recipe.parse import parse_yaml
from meshwright.recipe.tree import typed
from meshwright.views.score_text import score_text


@click.command(
    "score",
    cls=HelpCommand,
    examples=[
        "mw score 23_Softmax.py mine.py other.py --gpus 6,7",
        "mw score trimul mine.py --cpu --size max_n=64",
    ],
    sections={
        "Where to run": "--gpus --pool --cpu",
        "The evaluation": "--size --dtype --tolerance --timeout --memory --set",
    },
)
@click.argument("task")
@click.argument("programs", nargs=-1, metavar="[PROGRAM]...")
@click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="NAME=VALUE",
    help="Change a size of the problem. It can be repeated.",
)
@click.option("--gpus", metavar="IDS", help="Use these devices, such as 6,7. By default any.")
@click.option("--pool", metavar="POOL", help="Inside a run, borrow the devices from this pool.")
@click.option("--cpu", is_flag=True, help="Run on the CPU, even where there is a GPU.")
@click.option("--timeout", metavar="TIME", help="The time limit of one program. By default 5m.")
@click.option(
    "--memory",
    metavar="SIZE",
    help="The memory limit of one program. By default half of the machine's.",
)
@click.option(
    "--dtype",
    metavar="TYPE",
    help="Cast the problem to fp32, fp16 or bf16. By default it is as written.",
)
@click.option(
    "--tolerance",
    metavar="X",
    help="The numerical error allowed. By default 1e-4, or 1e-2 in half precision.",
)
@click.option(
    "--set",
    "others",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set any other option of the evaluation.",
)
@json_option
def command(
    task: str,
    programs: tuple[str, ...],
    sizes: tuple[str, ...],
    gpus: str | None,
    pool: str | None,
    cpu: bool,
    others: tuple[str, ...],
    as_json: bool,
    **named: str | None,
) -> None:
    """Check and time kernels or other programs, each in a sandbox.

    TASK is a KernelBench problem file, `trimul`, or a folder with an evaluator or one of its
    OpenEvolve configs. With no PROGRAM, the task's own is scored. The exit status is 1 if any
    program gets no score.
    """
    stated = {key: value for key, value in named.items() if value is not None}
    verdicts = score_programs(
        task,
        programs,
        sizes=_pairs(sizes, "--size"),
        options=parse_settings(Evaluation, _pairs(others, "--set") | stated),
        lender=_lender(gpus, pool, cpu),
        notice=notice,
    )
    named_verdicts = list(zip(programs or (task,), verdicts, strict=True))
    document = {"results": [{"program": name, **asdict(v)} for name, v in named_verdicts]}
    print_result(as_json, document, "\n".join(score_text(*pair) for pair in named_verdicts))
    sys.exit(not all(verdict.ok for verdict in verdicts))


def _pairs(words: tuple[str, ...], flag: str) -> dict[str, Any]:
    pairs = {}
    for word in words:
        name, _, value = word.partition("=")
        if not (name and value):
            raise InputError(f"{flag} takes NAME=VALUE, not {word!r}")
        pairs[name] = typed(parse_yaml(value, f"{flag} {name}"))
    return pairs


def _lender(gpus: str | None, pool: str | None, cpu: bool) -> Lender | None:
    if (gpus is not None) + (pool is not None) + cpu > 1:
        raise InputError("give only one of --gpus, --pool and --cpu")
    if pool is not None:
        return find_pool(pool)
    if gpus is not None:
        return listed_devices([each.strip() for each in gpus.split(",")])
    if cpu or (present := present_devices(None, os.environ)).vendor == "cpu" or not present.count:
        return None
    return listed_devices(present.ids)

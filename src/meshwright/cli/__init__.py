"""The `mw` command. Each subcommand is a module here, imported only when it is called."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from meshwright import __version__
from meshwright.base.errors import MeshwrightError, nearest
from meshwright.base.streams import open_standard_streams
from meshwright.cli.help_page import HelpGroup
from meshwright.cli.output import print_error

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# The summaries stand here so that `mw --help` imports no command.
_SECTIONS = {
    "Speed up a job, make it fit, or plan a new one (no GPU needed)": {
        "plan": "Find the fastest settings that fit, and a run's time and cost.",
        "estimate": "Predict a job's step time and memory, and say whether it fits.",
        "calibrate": "Fit the predictions to logs from your own cluster.",
    },
    "Run a job, here or on a cluster": {
        "init": "Write a recipe, the YAML file that describes a job.",
        "explain": "Show where each value of a recipe comes from.",
        "run": "Check a recipe, start its job and follow it.",
        "status": "Show the state and progress of runs.",
        "logs": "Print or follow a run's logs.",
        "cancel": "Stop a run.",
        "resume": "Start a run again, from its last checkpoint.",
        "fetch": "Copy a run's results from the machine that ran it.",
    },
    "Measure a job, or find out why it failed": {
        "report": "Measure or compare runs and logs, and explain a failure.",
        "gate": "Fail, in CI, if a run is worse than its baseline.",
        "sweep": "Run a recipe with many values, and tabulate the results.",
        "fit": "Find the largest batch, length or model that runs.",
        "score": "Check and time a kernel, or another program.",
    },
    "Set up and look after machines": {
        "doctor": "Say which tools and devices this machine has and lacks.",
        "connect": "Log in to a cluster once, for the commands that follow.",
        "nodes": "Check nodes' health, and list the bad ones.",
        "lease": "Run a command on a shared GPU, once it is free.",
        "cache": "List or prune cached models and data.",
        "completion": "Print a shell's completion script.",
    },
}
COMMANDS = {name: text for section in _SECTIONS.values() for name, text in section.items()}


class _Commands(HelpGroup):
    def main(self, *args: Any, **options: Any) -> Any:
        open_standard_streams()
        return super().main(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"no such command {cmd_name!r}. {nearest(cmd_name, COMMANDS)}")
        # Imports make many lasting objects, and collecting them would slow every start.
        gc.set_threshold(200_000)
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for heading, commands in _SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), text) for name, text in commands.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = (name for name in COMMANDS if name.startswith(incomplete))
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=COMMANDS[name]) for name in names), *options]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MeshwrightError as error:
            print_error(str(error))
            ctx.exit(error.exit_status)
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            print_error(f"{place}{error.strerror or error}")
            ctx.exit(1)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    examples=[
        "mw plan train.sh",
        "mw plan --model llama-3-8b --gpus 16 --tokens 100B",
        "mw report train.log",
        "mw plan --help",
    ],
)
@click.version_option(__version__, prog_name="meshwright")
def main() -> None:
    """Plan, launch and measure distributed LLM training and RL jobs."""

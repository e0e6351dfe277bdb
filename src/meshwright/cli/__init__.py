"""The `mw` command. Each subcommand is a module here, imported only when it is called."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from meshwright import __version__
from meshwright.base.errors import MeshwrightError, nearest
from meshwright.base.streams import open_standard_streams
from meshwright.cli.output import print_error

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# The summaries stand here so that `mw --help` imports no command.
COMMANDS = {
    "plan": "Find the best placement of a job that fits.",
    "estimate": "Break down one layout's time and memory.",
    "calibrate": "Fit the cost model to your own runs.",
    "run": "Check a recipe, start its job and follow it.",
    "report": "Measure runs, or any engine's logs.",
    "gate": "Fail if a run is worse than its baseline.",
    "sweep": "Run a recipe at many points, and tabulate them.",
    "fit": "Find the largest size that runs.",
    "init": "Write a first recipe.",
    "explain": "Show where each value of a recipe comes from.",
    "status": "Show what has become of runs.",
    "logs": "Print or follow a run's logs.",
    "cancel": "Stop a run.",
    "resume": "Start a run again, with its checkpoints.",
    "fetch": "Copy a run's results from the machine that ran it.",
    "connect": "Log in to a cluster once, for the commands that follow.",
    "lease": "Run a command on a borrowed device.",
    "score": "Check and time a kernel, or any program of an evolve task.",
    "nodes": "List bad nodes, or check nodes.",
    "cache": "List or prune the cached assets.",
    "doctor": "Say what this machine has and lacks.",
    "completion": "Print a shell's completion script.",
}


class _Commands(click.Group):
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
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="meshwright")
def main() -> None:
    """Plan, launch and measure distributed LLM training and RL jobs."""

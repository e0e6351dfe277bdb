"""`mw completion`."""

import click
from click.shell_completion import get_completion_class

from meshwright.cli.help_page import HelpCommand


@click.command(
    "completion",
    cls=HelpCommand,
    examples=[
        'eval "$(mw completion bash)"',
        'eval "$(mw completion zsh)"',
        "mw completion fish | source",
    ],
)
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish")))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a script that makes a shell complete mw's commands and options."""
    writer = get_completion_class(shell)
    if writer:
        click.echo(writer(context.find_root().command, {}, "mw", "_MW_COMPLETE").source())

"""`mw completion`."""

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish")))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    bash, zsh:  eval "$(mw completion bash)"
    fish:       mw completion fish | source
    """
    writer = get_completion_class(shell)
    if writer:
        click.echo(writer(context.find_root().command, {}, "mw", "_MW_COMPLETE").source())

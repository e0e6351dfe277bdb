"""`mw connect`."""

import click

from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import notice
from meshwright.transport.session import connect
from meshwright.transport.ssh import Ssh


@click.command(
    cls=HelpCommand,
    examples=["mw connect login.example.org", "mw connect login.example.org --close"],
)
@click.argument("host")
@click.option("--close", is_flag=True, help="Close the shared connection. Jobs go on.")
def command(host: str, close: bool) -> None:
    """Log in to a cluster over ssh, and keep the connection for later commands.

    HOST is what a recipe has as `cluster.ssh`. At a terminal, every command logs in by itself. A
    script cannot answer a password prompt, so run this before it.
    """
    if close:
        notice(f"closed the connection to {host}" if Ssh(host).close() else f"{host} was not open")
        return
    with connect(Ssh(host)):
        notice(f"connected to {host}")

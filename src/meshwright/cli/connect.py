"""`mw connect`."""

import click

from meshwright.cli.output import notice
from meshwright.transport.session import connect
from meshwright.transport.ssh import Ssh


@click.command()
@click.argument("host")
@click.option("--close", is_flag=True, help="Close the shared connection. Jobs go on.")
def command(host: str, close: bool) -> None:
    """Log in to HOST, a recipe's `cluster.ssh`, and keep the connection for later commands.

    Any command at a terminal does this by itself. Scripts cannot answer a prompt, so run it first.
    """
    if close:
        notice(f"closed the connection to {host}" if Ssh(host).close() else f"{host} was not open")
        return
    with connect(Ssh(host)):
        notice(f"connected to {host}")

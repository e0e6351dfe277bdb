"""`mw doctor`."""

import click

from meshwright.cli.help_page import HelpCommand
from meshwright.cli.output import json_option, print_result
from meshwright.compile.doctor import examine
from meshwright.views.table import Table


@click.command("doctor", cls=HelpCommand, examples=["mw doctor"])
@json_option
def command(as_json: bool) -> None:
    """List the tools and devices that this machine has and lacks. Plans and reports need none."""
    facts = examine()
    rows = [("has" if fact.present else "lacks", fact.subject, fact.detail) for fact in facts]
    print_result(as_json, {"facts": list(map(vars, facts))}, Table(("", "", ""), rows).text())

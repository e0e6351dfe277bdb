"""How a command's `--help` is laid out: what it does, examples, and its options under headings."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

Sections = Mapping[str, str]
"""Each heading of a page, with the flags that stand under it, separated by spaces."""


class HelpCommand(click.Command):
    """A command whose help has examples, and options in sections. Unlisted options come last."""

    def __init__(
        self,
        *args: Any,
        examples: Sequence[str] = (),
        sections: Sections | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.examples, self.sections = examples, sections or {}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.examples:
            with formatter.section("Examples"):
                for example in self.examples:
                    formatter.write(f"  {example}\n")
        left = {
            max(o.opts, key=len): o for o in self.get_params(ctx) if isinstance(o, click.Option)
        }
        for heading, flags in self.sections.items():
            with formatter.section(heading):
                formatter.write_dl([_row(left.pop(flag), ctx) for flag in flags.split()])
        with formatter.section("Other options" if self.sections else "Options"):
            formatter.write_dl([_row(option, ctx) for option in left.values()])


class HelpGroup(HelpCommand, click.Group):
    """A command with subcommands, whose help pages are laid out in the same way."""

    command_class = HelpCommand

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)


def _row(option: click.Option, ctx: click.Context) -> tuple[str, str]:
    """Return an option's flags and its meaning. click's own row would add the bounds of numbers."""
    if option.secondary_opts:
        return f"--[no-]{option.opts[0].removeprefix('--')}", option.help or ""
    value = "" if option.is_flag else f" {option.make_metavar(ctx)}"
    return ", ".join(option.opts) + value, option.help or ""

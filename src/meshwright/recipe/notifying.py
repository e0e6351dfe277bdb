"""The `notify` section: whom a job tells of its end."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from meshwright.recipe.fields import Argv, Duration, Many, RecipeSection, Word


def _address(text: str) -> str:
    # A resumed run holds a placeholder until its secrets are given again.
    if text and "\0" not in text and not re.fullmatch(r"https?://[!-~]+", text):
        raise ValueError("expected an address that starts with https:// or http://")
    return text


class NotifySection(RecipeSection):
    run: Argv = ()
    """A command. It gets the event as JSON on standard input, and `MESHWRIGHT_MESSAGE`."""
    webhook: Annotated[Word, AfterValidator(_address)] = ""
    """An address to which the event is posted as JSON. It is treated as a secret."""
    when: Many[Literal["succeeded", "failed", "cancelled"]] = ("succeeded", "failed", "cancelled")
    """The ends to tell of."""
    timeout: Annotated[Duration, Field(le=3600)] = 20
    """How long the command, and the webhook, may take."""

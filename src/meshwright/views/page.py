"""The one HTML page that every report fills: self-contained, with no script and no request."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jinja2
from markupsafe import Markup

from meshwright import __version__
from meshwright.views.svg import tag
from meshwright.views.table import Table

_PHONE_CHARS = 40
_WRAPS_AT_CHARS = 16
_LONG_WORD = re.compile(r"\S{32}")


@dataclass(frozen=True)
class Quote:
    """Text shown as it is, in a fixed-width box."""

    text: str


PagePart = str | Table | Quote
"""Text becomes a paragraph and is escaped; a chart from `views.svg` is drawn."""


@dataclass(frozen=True)
class PageSection:
    title: str
    parts: Sequence[PagePart]
    alert: bool = False
    folded: bool = False
    """Whether it shows only its title until it is clicked."""
    half: bool = False
    """Whether it takes half of a wide page, beside the next such section."""


def code(text: str) -> Markup:
    """Return text in fixed width, whose flags do not break at their dashes."""
    # A phone breaks a long setting before its value, rather than inside it.
    words = [
        Markup("=<wbr>").join(word.split("=")) if _LONG_WORD.match(word) else word
        for word in text.split(" ")
    ]
    return tag("code", Markup(" ").join(tag("span", word) for word in words))


def render_page(
    title: str,
    sections: Sequence[PageSection],
    *,
    answer: str = "",
    is_bad: bool = False,
    subtitle: str = "",
    figures: Sequence[tuple[str, str]] = (),
) -> str:
    """Return a page that leads with `answer`, and then `figures`, as pairs of name and value.

    Empty parts are left out, and so are sections that have nothing else.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshwright.views"), autoescape=True, trim_blocks=True
    )
    environment.tests["table"] = lambda part: isinstance(part, Table)
    environment.tests["quote"] = lambda part: isinstance(part, Quote)
    environment.tests["numeric_in"] = lambda column, table: table.numeric(column)
    environment.tests["broad"] = _is_broad
    environment.tests["long"] = lambda cell: bool(_LONG_WORD.search(_visible(cell)))
    environment.filters["with_code"] = _with_code
    filled = [replace(each, parts=list(filter(_has_content, each.parts))) for each in sections]
    return environment.get_template("page.html").render(
        title=title,
        subtitle=subtitle,
        answer=answer,
        is_bad=is_bad,
        figures=figures,
        sections=[each for each in filled if each.parts],
        version=__version__,
    )


def _with_code(text: str) -> Markup:
    """Return a paragraph with what stands between backticks in fixed width."""
    pieces = re.split(r"`([^`\n]{1,80})`", text)
    return Markup().join(code(piece) if n % 2 else piece for n, piece in enumerate(pieces))


def _has_content(part: PagePart) -> bool:
    return bool(part.rows if isinstance(part, Table) else part)


def _visible(cell: str) -> str:
    return cell.striptags() if isinstance(cell, Markup) else cell


def _is_broad(table: Table) -> bool:
    """Whether a table is too wide for a phone, where each of its rows then becomes a card."""
    width = 0
    for name, *cells in zip(table.header, *table.rows, strict=True):
        texts = list(map(_visible, cells))
        words = [word for text in (name, *texts) for word in text.split()]
        width += 2 + max([min(max(map(len, texts)), _WRAPS_AT_CHARS), *map(len, words)])
    return width > _PHONE_CHARS

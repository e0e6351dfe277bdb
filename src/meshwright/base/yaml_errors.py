"""Naming the cause of a fault in YAML, for recipes, devices and engines' configs alike."""

import re
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError

_NO_BREAK_SPACE = "\xa0"
_FULL_WIDTH_COLON = "\uff1a"
_UNSPACED_PAIR = re.compile(rf"\s*\w+(:\s?|{_FULL_WIDTH_COLON}\s?)[\w.-]+(/[\w.-]+)*\s*")
_SPACE_AFTER_COLON = "Put a plain colon and a plain space after each key."


def syntax_error(error: Any, text: str, source: Path | str) -> InputError:
    """Convert ruamel's error, without its excerpt of the file, which could hold a secret."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return InputError(f"not valid YAML: {str(error).splitlines()[0]}", file=source, line=line)
    start = error.context_mark or mark
    context = f" ({error.context} from line {start.line + 1})" if start.line < mark.line else ""
    return InputError(
        f"not valid YAML at column {mark.column + 1}: {error.problem}{context}",
        file=source,
        line=mark.line + 1 if isinstance(source, Path) else None,
        remedy=syntax_remedy(error, text),
    )


def syntax_remedy(error: Any, text: str) -> str:
    """Return how to mend the slip that most likely led to ruamel's error, if one is known."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return ""
    lines = [*text.split("\n"), ""]
    line = lines[mark.line]
    nearby = lines[max((error.context_mark or mark).line - 1, 0) : mark.line + 1]
    if "\t" in line:
        return "Use spaces: YAML does not allow a tab here."
    if any(_NO_BREAK_SPACE in each for each in nearby):
        return "This line or one above holds a no-break space. Type a plain one in its place."
    if line.startswith("```"):
        return "Remove the ``` lines, which belong to Markdown."
    if "flow" in str(error.context) and "${" in line:
        return 'Inside [...] or {...}, put quotes around a value with ${...}: "--lr=${vars.lr}".'
    if any(_UNSPACED_PAIR.fullmatch(each) and ": " not in each for each in nearby):
        return _SPACE_AFTER_COLON
    if "mapping values" in str(error.problem):
        return "Check the indentation, and put quotes around a value that holds `: `."
    return ""


def key_fault(key: str) -> tuple[str, str] | None:
    """Return the problem and remedy for a key whose spaces came from a web page.

    Such a file is often valid YAML, in which the key has left its section or changed its name.
    """
    if _NO_BREAK_SPACE in (key[:1], key[-1:]):
        return f"the key {key.strip()} has a no-break space beside it", "Type plain spaces."
    return None


def section_fault(key: str, below: str) -> tuple[str, str] | None:
    """Return the problem and remedy if the unquoted text `below` a key was meant as a section."""
    if _UNSPACED_PAIR.fullmatch(below):
        remedy = f"{_SPACE_AFTER_COLON} If it is text, put quotes around it."
        return f"YAML takes the line below {key} for text, and not for a key and its value", remedy
    return None

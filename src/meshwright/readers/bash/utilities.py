"""The output of harmless utilities such as `dirname`, `expr` and `bc`, worked out from their input.

Each function gives None for a use that it does not know, and the output is then unknown.
"""

import posixpath
import re
from collections.abc import Callable

from meshwright.readers.bash import patterns
from meshwright.readers.bash.arithmetic import OPERATIONS, NotComputable
from meshwright.readers.bash.decimals import decimal_value
from meshwright.readers.bash.printing import NEWLINE, lines_of, terminated
from meshwright.readers.bash.words import unescaped
from meshwright.readers.values import (
    UNKNOWN,
    Passage,
    Piece,
    Value,
    any_words,
    identity,
    joined,
    literal,
    part,
    text_of,
    unknown_in,
)

MAX_SEQUENCE = 10_000
_Known = Callable[[list[str], str], str | None]


def _dirname(arguments: list[Value], _: Value | None) -> Value | None:
    if not arguments:
        return None
    path, text = arguments[-1], text_of(arguments[-1]).rstrip("/")
    folder = posixpath.dirname(text)
    if UNKNOWN in text[len(folder) :] and not folder:
        return None
    return (
        part(path, 0, len(folder)) or literal("/" if text_of(path)[:1] == "/" else ".")
    ) + NEWLINE


def _basename(arguments: list[Value], _: Value | None) -> Value | None:
    arguments = [value for value in arguments if text_of(value) != "--"]
    if not 0 < len(arguments) < 3 or text_of(arguments[0]).startswith("-"):
        return None
    text = text_of(arguments[0]).rstrip("/")
    start, suffix = text.rfind("/") + 1, text_of(arguments[-1]) if arguments[1:] else ""
    name = text[start:].removesuffix(suffix) or text[start:]
    return part(arguments[0], start, start + len(name)) + NEWLINE


def _lines(name: str, arguments: list[Value], given: Value | None) -> Value | None:
    """`head`, `tail`, `sort -u`, `uniq` and `wc`, which also work on lines such as hosts' names."""
    if given is None or any(
        p.unknown and not (p.unknown.one_word or p.unknown.unset) for p in given
    ):
        return None
    given = tuple(piece for piece in given if not (piece.unknown and piece.unknown.unset))
    options, lines = "".join(map(text_of, arguments)), lines_of(given)
    if name == "wc":
        counts = {"-l": text_of(given).count("\n"), "-w": len(text_of(given).split())}
        return literal(f"{counts[options]}\n") if options in counts else None
    if name in ("head", "tail"):
        if not (found := re.fullmatch(r"(?:-n?([1-9]\d{,8}))?", options)):
            return None
        count = int(found[1] or 10)
        return terminated(lines[:count] if name == "head" else lines[-count:])
    keys = [identity(line) for line in lines]
    if name == "uniq" and not options:
        return terminated([x for i, x in enumerate(lines) if not i or keys[i] != keys[i - 1]])
    if name == "sort" and options in ("", "-u") and all(key[:1] == UNKNOWN for key in keys):
        return terminated(list(dict(zip(keys, lines, strict=True)).values()) if options else lines)
    return None


def _expr(arguments: list[str], _: str) -> str | None:
    tokens = ["==" if token == "=" else token for token in arguments]
    is_number = [re.fullmatch(r"-?\d{1,18}", token) is not None for token in tokens]
    if not all(n or t in "()" or t in OPERATIONS for n, t in zip(is_number, tokens, strict=True)):
        return None
    return None if "^" in tokens else f"{decimal_value(' '.join(tokens), 0)[0]}\n"


def _bc(arguments: list[str], text: str) -> str | None:
    scale, output = 20 if "-l" in arguments else 0, ""
    for statement in filter(str.strip, re.split("[;\n]", text)):
        if found := re.fullmatch(r"\s*scale\s*=\s*(\d{1,2})\s*", statement):
            scale = int(found[1])
            continue
        value, places = decimal_value(statement, scale)
        digits = str(abs(int(value * 10**places))).rjust(places, "0")
        number = f"{digits[:-places]}.{digits[-places:]}" if places and value else str(abs(value))
        output += f"{'-' if value < 0 else ''}{number}\n"
    return output


def _seq(arguments: list[str], _: str) -> str | None:
    separator = "\n"
    if arguments[0] == "-s":
        separator, arguments = arguments[1], arguments[2:]
    elif arguments[0].startswith("-s"):
        separator, arguments = arguments[0][2:], arguments[1:]
    *others, last = map(int, arguments)
    if len(others) > 2:
        return None
    first, step = [*others, 1, 1][:2]
    numbers = range(first, last + (1 if step > 0 else -1), step)
    if len(numbers) > MAX_SEQUENCE:
        return None
    return separator.join(map(str, numbers)) + "\n" if numbers else ""


def _tr(arguments: list[str], text: str) -> str | None:
    def characters(written: str) -> str:
        spelled = patterns.with_classes(unescaped(written)).replace(r"\s", " \t\n\r")
        return re.sub(
            "([ -~])-([ -~])", lambda m: "".join(map(chr, range(ord(m[1]), ord(m[2]) + 1))), spelled
        )

    if len(arguments) != 2 or (arguments[0][:1] == "-" and arguments[0] not in ("-", "-d")):
        return None
    if arguments[0] == "-d":
        return text.translate(dict.fromkeys(map(ord, characters(arguments[1]))))
    old, new = map(characters, arguments)
    return text.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))


def _cut(arguments: list[str], text: str) -> str | None:
    found = re.fullmatch(
        r"(?:-d(.))?-([fc])(\d*)(-?)(\d*)(?:-d(.))?", "".join(arguments), re.DOTALL
    )
    if not found:
        return None
    mark, first = found[1] or found[6] or "\t", int(found[3] or 1) - 1
    chosen = slice(first, (int(found[5]) if found[5] else None) if found[4] else first + 1)
    if found[2] == "c":
        return "".join(f"{line[chosen]}\n" for line in text.splitlines())
    cut = (mark.join(x.split(mark)[chosen]) if mark in x else x for x in text.splitlines())
    return "".join(f"{line}\n" for line in cut)


def _awk(arguments: list[str], text: str) -> str | None:
    *options, program = arguments
    found = re.fullmatch(r"\s*(BEGIN)?\s*\{\s*print\s*(.*?)[;\s]*\}\s*", program, re.DOTALL)
    separator = re.fullmatch(r"(?:-F(.))?", "".join(options))
    if not (found and separator):
        return None
    if found[1]:
        whole = re.fullmatch(r"int\((.*)\)", found[2])
        value = decimal_value(whole[1] if whole else found[2], None)[0]
        return f"{int(value)}\n" if whole or value.denominator == 1 else f"{float(value):.6g}\n"
    rows = [line.split(separator[1]) if line else [] for line in text.splitlines()]
    if found[2] == "NF":
        return "".join(f"{len(row)}\n" for row in rows)
    if not (field := re.fullmatch(r"\$([1-9]|NF)", found[2])):
        return None
    chosen = slice(-1, None) if field[1] == "NF" else slice(int(field[1]) - 1, int(field[1]))
    return "".join("".join(row[chosen]) + "\n" for row in rows)


def _grep(arguments: list[str], text: str) -> str | None:
    *options, regex = arguments
    letters = set("".join(options)) - {"-"}
    if not letters <= set("qciEFov") or not all(option[:1] == "-" for option in options):
        return None
    longest = max(map(len, text.splitlines()), default=0)
    regex = re.escape(regex) if "F" in letters else _regex(regex, "E" in letters)
    pattern = patterns.compiled(f"(?i){regex}" if "i" in letters else regex, longest)
    if pattern is None:
        return None
    lines = [x for x in text.splitlines() if bool(pattern.search(x)) != ("v" in letters)]
    if "c" in letters:
        return f"{len(lines)}\n"
    if "o" in letters:
        lines = [found[0] for line in lines for found in pattern.finditer(line) if found[0]]
    return "".join(f"{line}\n" for line in lines)


def _regex(written: str, extended: bool) -> str:
    def swapped(found: re.Match[str]) -> str:
        return found[0] if not found[2] else found[2] if found[1] else "\\" + found[2]

    regex = written if extended else re.sub(r"(\\?)([(){}|+?])|\\.", swapped, written)
    return patterns.with_classes(regex)


def sed(arguments: list[Value], given: Value | None) -> Value | None:
    """Apply `s/old/new/` commands, keeping where the text that they leave and insert came from."""
    texts = [text_of(argument) for argument in arguments]
    scripts = [
        a for a, text in zip(arguments, texts, strict=True) if text not in ("-e", "-E", "-r")
    ]
    if given is None or not scripts or (len(scripts) > 1 and texts.count("-e") != len(scripts)):
        return None
    lines = lines_of(given)
    for script in scripts:
        text, position = text_of(script), 0
        while position < len(text):
            step = re.compile(
                r"s([^\w\s])((?:\\.|(?!\1)[^\\])*)\1((?:\\.|(?!\1)[^\\])*)\1(g?)[;\s]*"
            )
            if not (found := step.match(text, position)) or UNKNOWN in found[2]:
                return None
            longest = max((len(text_of(line)) for line in lines), default=0)
            regex = _regex(found[2], "-E" in texts or "-r" in texts)
            pattern = patterns.compiled(regex, longest)
            if pattern is None or len(text_of(given)) * len(found[3]) > 10**7 or longest > 10**5:
                return None
            new = part(script, *found.span(3))
            lines = [_substituted(line, pattern, new, bool(found[4])) for line in lines]
            position = found.end()
    return terminated(lines)


def _substituted(line: Value, pattern: re.Pattern[str], new: Value, everywhere: bool) -> Value:
    pieces: list[Piece] = []
    position, old = 0, Passage(line)
    for found in pattern.finditer(old.text):
        if position and found.start() == position and not found[0]:
            continue
        pieces += old.part(position, found.start())
        for token in re.finditer(r"\\(.)|&|[^\\&]+", text_of(new)):
            if token[0] == "&" or (token[1] or "").isdigit():
                pieces += old.part(*found.span(int(token[1] or 0)))
            else:
                pieces += (
                    literal(unescaped(token[0], "/&|.")) if token[1] else part(new, *token.span())
                )
        position = found.end()
        if not everywhere:
            break
    return (*pieces, *old.part(position, len(old.text)))


_ON_VALUES = {"dirname": _dirname, "basename": _basename, "sed": sed}
_ON_KNOWN_TEXT: dict[str, _Known] = {
    "expr": _expr,
    "bc": _bc,
    "seq": _seq,
    "tr": _tr,
    "cut": _cut,
    "awk": _awk,
    "grep": _grep,
    "rev": lambda _, text: "".join(f"{line[::-1]}\n" for line in text.splitlines()),
    "xargs": lambda arguments, text: None if arguments else " ".join(text.split()) + "\n",
}
_ON_LINES = ("head", "tail", "wc", "sort", "uniq")


def names_a_file(name: str, arguments: list[str]) -> bool:
    """Return whether a filter's last argument is the file that it reads."""
    valued = ("-n", "-d", "-f", "-F", "-v", "-m", "-k") if name != "grep" else ("-m", "-A", "-B")
    operands = [
        index
        for index, text in enumerate(arguments)
        if not text.startswith("-") and not (index and arguments[index - 1] in valued)
    ]
    if name in ("sed", "grep", "awk"):  # The first operand is the program or the pattern.
        operands = operands[max(arguments.count("-e"), 1) :]
    is_filter = name in ("sed", "grep", "awk", "cut", "head", "tail", "sort", "uniq")
    return is_filter and operands == [len(arguments) - 1]


def output_of(name: str, arguments: list[Value], given: Value | None) -> Value | None:
    """Return what a utility prints for its arguments and its input, or None if that is unknown."""
    try:
        if any(map(any_words, arguments)):
            return None
        if name in _ON_VALUES:
            return _ON_VALUES[name](arguments, given)
        if name in _ON_LINES:
            return _lines(name, arguments, given)
        texts = [text_of(argument) for argument in arguments]
        needs_input = name not in ("expr", "seq") and "BEGIN" not in "".join(texts)
        everything = joined([*arguments, (given or ()) if needs_input else ()])
        if unknown_in(everything) or (needs_input and given is None):
            return None
        output = _ON_KNOWN_TEXT[name](texts, text_of(given or ()))
    except (NotComputable, ValueError, LookupError, OverflowError):
        return None
    return None if output is None else (Piece(output, secret=any(p.secret for p in everything)),)

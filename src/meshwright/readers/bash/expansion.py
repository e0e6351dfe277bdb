"""From a word as it is written to the arguments that it becomes."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import NamedTuple

from meshwright.readers.bash import patterns
from meshwright.readers.bash.state import ShellVariable
from meshwright.readers.bash.variables import Variables
from meshwright.readers.bash.words import (
    ArithmeticExpansion,
    DoubleQuoted,
    Parameter,
    Parts,
    ShellWord,
    Substitution,
    Text,
)
from meshwright.readers.values import (
    UNKNOWN,
    Piece,
    Span,
    Unknown,
    Value,
    Word,
    as_bash_sees,
    joined,
    literal,
    may_split,
    part,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

_BRACES = re.compile(r"(?<!\$)\{.*(,|\.\.).*\}", re.DOTALL)
_MAX_TRACED_PIECES, _MAX_USES = 12, 8


class _Stretch(NamedTuple):
    """A part of an expanded word. `how` is one of the four constants below."""

    value: Value
    how: int


_PLAIN, _QUOTED, _SPLIT, _BREAK = range(4)
_NEXT_WORD = _Stretch((), _BREAK)


def _through(value: Value, at: Span | None) -> Value:
    """Return a value that records having passed through an expansion."""
    if at is None or len(value) > _MAX_TRACED_PIECES:
        return value
    return tuple(
        Piece(p.text, p.at, (*p.uses[: _MAX_USES - 1], at), p.unknown, p.quoted, p.secret)
        for p in value
    )


def quoting(value: Value, quoted: bool) -> Value:
    """Return a value whose unknown parts are, or are not, inside quotes."""
    if not any(piece.unknown for piece in value):
        return value
    return tuple(piece._replace(quoted=quoted) if piece.unknown else piece for piece in value)


def _recomputed(text: str, old: Value) -> Value:
    return (Piece(text, secret=any(piece.secret for piece in old)),)


class Expander:
    """Expands words. `substitute` gives the output of a command substitution."""

    def __init__(self, shell: Variables, substitute: Callable[[Substitution], Value]) -> None:
        self._shell, self._substitute = shell, substitute

    def words(self, written: Iterable[ShellWord]) -> list[Word]:
        """Return the arguments. An unset variable stays as a word for which `vanishes` is true."""
        words: list[Word] = []
        for word in written:
            first = word.parts[0] if word.parts else None
            if len(word.parts) == 1 and type(first) is Text and word.text.isidentifier():
                words.append(Word(first.value, word.at))
                continue
            versions = [word.parts]
            if "{" in word.text and _BRACES.search(word.text[:1000]):
                versions = patterns.brace_expansions(word.parts)
                if len(versions) > patterns.MAX_BRACE_WORDS:
                    limit = f"{patterns.MAX_BRACE_WORDS:,}"
                    raise self._shell.refuse(f"braces make more than the limit of {limit} words")
            for parts in versions:
                words += [Word(field, word.at) for field in self._fields(self._stretches(parts))]
            self._shell.spend(len(versions) // 8)
        self._shell.spend(len(words) // 32)
        return words

    def value(self, parts: Parts) -> Value:
        """Return the one value that a word has where it is not split, as in an assignment."""
        stretches = self._stretches(parts)
        return tuple(p for s in stretches for p in (literal(" ") if s is _NEXT_WORD else s.value))

    def pattern(self, parts: Parts, *, is_regex: bool = False) -> str | Unknown | None:
        """Return a pattern as a regular expression, or None if it has no such form."""
        stretches = []
        for stretch in self._stretches(parts):
            text = self._shell.seen(stretch.value)
            if isinstance(text, Unknown):
                return text
            stretches.append((text, stretch.how == _QUOTED))
        if is_regex:
            regex = "".join(re.escape(text) if quoted else text for text, quoted in stretches)
            return patterns.with_classes(regex)
        return patterns.glob_regex(stretches)

    def _stretches(self, parts: Parts, quoted: bool = False) -> list[_Stretch]:
        result: list[_Stretch] = []
        for each in parts:
            if isinstance(each, Text):
                value = each.value if result or each.quoted else self._home(each.value)
                result.append(_Stretch(value, _QUOTED if quoted or each.quoted else _PLAIN))
            elif isinstance(each, DoubleQuoted):
                inner = self._stretches(each.parts, True)
                result += inner if each.parts else [_Stretch((), _QUOTED)]
            elif isinstance(each, Parameter):
                result += self._parameter(each, quoted)
            elif isinstance(each, ArithmeticExpansion):
                number = self._shell.evaluate(self.value(each.parts))
                result.append(
                    _Stretch(_through(self._shell.number_value(number), each.at), _QUOTED)
                )
            elif isinstance(each, Substitution):
                value = quoting(_through(self._substitute(each), each.at), quoted)
                result.append(_Stretch(value, _QUOTED if quoted else _SPLIT))
            else:
                elements = joined(word.value for word in self.words(each.words))
                result.append(_Stretch(literal("(") + elements + literal(")"), _QUOTED))
        return result

    def _home(self, value: Value) -> Value:
        if value and value[0].text[:2] in ("~", "~/") and (home := self._shell.variable("HOME")):
            return home.items.get(0, ()) + part(value, 1)
        return value

    def _separators(self) -> str:
        variable = self._shell.state.variables.get("IFS")
        return text_of(variable.items[0]) if variable and 0 in variable.items else " \t\n"

    def split(self, value: Value) -> list[Value]:
        return self._fields([_Stretch(value, _SPLIT)])

    def split_into(self, line: Value, count: int) -> list[Value]:
        """Return a line as `read` gives it to some variables: the last gets all the rest."""
        separators, text = self._separators(), text_of(line)
        blanks = "".join(each for each in separators if each.isspace())
        start, end = len(text) - len(text.lstrip(blanks)), len(text.rstrip(blanks))
        marks, space = (f"[{re.escape(each)}]" if each else "(?!)" for each in (separators, blanks))
        between = re.compile(f"{space}*{marks}{space}*")
        fields = []
        for _ in range(count - 1):
            found = between.search(text, start, end)
            fields.append(part(line, start, found.start() if found else end))
            start = found.end() if found else end
        return [*fields, part(line, start, end)]

    def _fields(self, stretches: list[_Stretch]) -> list[Value]:
        if len(stretches) == 1 and stretches[0].how != _SPLIT:
            return [stretches[0].value]
        fields: list[Value] = []
        field: list[Piece] | None = None
        after_blank = False
        separators = self._separators()
        tokens = re.compile(f"[^{re.escape(separators)}]+|(.)" if separators else ".+", re.DOTALL)
        for value, how in stretches:
            if how == _BREAK:
                fields += [] if field is None else [tuple(field)]
                field = None
            elif how != _SPLIT:
                field = [*(field or ()), *value]
            for piece in value if how == _SPLIT else ():
                for token in tokens.finditer(piece.text):
                    if not token.lastindex:
                        field = [] if field is None else field
                        field.append(piece.cut(*token.span()))
                    elif field is not None:
                        fields.append(tuple(field))
                        field, after_blank = None, token[0].isspace()
                    elif not token[0].isspace():
                        fields += [] if after_blank else [()]
                        after_blank = False
        return fields if field is None else [*fields, tuple(field)]

    def _parameter(self, parameter: Parameter, quoted: bool) -> list[_Stretch]:
        shell, operator = self._shell, parameter.operator
        values, spread = self._lookup(parameter)
        how = _QUOTED if quoted else _SPLIT
        if values is None or (
            values == [()] and (parameter.prefix or parameter.name in shell.emptied)
        ):
            shell.last_unset = Unknown(f"${parameter.name} is not set", unset=True)
        if operator.lstrip(":") in ("-", "=", "+", "?"):
            present = self._is_present(values, null_counts=operator[0] == ":")
            if isinstance(present, Unknown) and operator[-1] != "?":
                values = [self._uncertain_default(parameter, present, values or [])]
            elif bool(present) == (operator[-1] == "+") and operator[-1] != "?":
                return self._alternative(parameter, quoted)
            elif operator[-1] == "+":
                values = [()]
        if values is None:
            at = parameter.at
            place = (at.source.path, at.line) if at else shell.place()
            missing = shell.missing(parameter.name, *place)
            values = [quoting(missing, False) if spread else missing]
        if parameter.prefix == "#":
            text = as_bash_sees(joined(values))
            length = text if isinstance(text, Unknown) else len(text)
            values, spread = [shell.count(values) if spread else shell.number_value(length)], ""
        elif operator and operator.lstrip(":") not in ("-", "=", "+", "?"):
            values = self._operated(parameter, values, spread)
        if spread == "*" and quoted:
            kept = [value for value in values if not vanishes(value)]
            values, spread = [joined(kept, self._separators()[:1])], ""
        if parameter.name in ("0", "BASH_SOURCE") and parameter.at:
            shell.self_references[parameter.at] = text_of(joined(values))
        result: list[_Stretch] = []
        for value in values:
            # Quotes around a whole array leave its elements as they are, unknown ones too.
            value = value if spread and quoted else quoting(value, quoted)
            result += [_NEXT_WORD, _Stretch(_through(shell.sized(value), parameter.at), how)]
        return result[1:]

    def _lookup(self, parameter: Parameter) -> tuple[list[Value] | None, str]:
        """Return a parameter's values, None if it is unset, and `@` or `*` if it is a list."""
        shell, name, subscript = self._shell, parameter.name, parameter.subscript
        spread = name if name in ("@", "*") else subscript if isinstance(subscript, str) else ""
        variable = shell.variable(name)
        if parameter.prefix == "!" and spread:
            keys = variable.items if variable else {}
            unknown = next(filter(None, map(may_split, keys.values())), None)
            return [unknown_value(unknown)] if unknown else [literal(str(k)) for k in keys], spread
        if spread:
            return variable and variable.elements(), spread
        index = shell.index(name, self.value(subscript)) if isinstance(subscript, tuple) else 0
        if isinstance(index, Unknown):
            return [unknown_value(index.derived())], ""
        value = variable and shell.element(variable, index)
        if parameter.prefix == "!" and value is not None and parameter.operator not in ("*", "@"):
            target = shell.seen(value)
            if isinstance(target, Unknown):
                return [unknown_value(target.derived())], ""
            if target.endswith(("[@]", "[*]")):
                return (shell.variable(target[:-3]) or ShellVariable({})).elements(), target[-2]
            name, index = shell.reference(target)
            variable = shell.variable(name)
            value = unknown_value(index) if isinstance(index, Unknown) else None
            value = value or (variable and shell.element(variable, index))  # type: ignore[arg-type]
        return None if value is None else [value], ""

    def _is_present(self, values: list[Value] | None, *, null_counts: bool) -> bool | Unknown:
        if not values:
            return False
        value = joined(values)
        unknown = unknown_in(value)
        if any(piece.text and not piece.unknown for piece in value):
            return True
        if unknown and not unknown.unset:
            return unknown.one_word or unknown
        return not null_counts and not (len(values) > 1 and vanishes(value))

    def _uncertain_default(
        self, parameter: Parameter, cause: Unknown, values: list[Value]
    ) -> Value:
        """Return `${name:-word}` or `${name:+word}` for a variable that may be empty."""
        if parameter.operator[-1] != "+" and not cause.options:
            return joined(values)
        operand = Word(self.value(parameter.operands[0])).text
        if parameter.operator[-1] == "+":
            return unknown_value(cause.derived()._replace(options=("", operand)))
        return unknown_value(cause._replace(options=tuple(o or operand for o in cause.options)))

    def _alternative(self, parameter: Parameter, quoted: bool) -> list[_Stretch]:
        """Return the word of `${name:-word}` or one of its like."""
        stretches = self._stretches(parameter.operands[0], quoted)
        if parameter.operator[-1] == "=":
            self._shell.assign(parameter.name, tuple(p for s in stretches for p in s.value))
        if quoted and not stretches:
            return [_Stretch((), _QUOTED)]
        return [
            s if s is _NEXT_WORD else _Stretch(_through(s.value, parameter.at), s.how or _SPLIT)
            for s in stretches
        ]

    def _operated(self, parameter: Parameter, values: list[Value], spread: str) -> list[Value]:
        if parameter.operator != ":":
            return [self._edited(parameter, value) for value in values]
        bounds = [self._shell.evaluate(self.value(parts)) for parts in parameter.operands]
        unknown = next((bound for bound in bounds if isinstance(bound, Unknown)), None)
        unknown = unknown or next(
            filter(None, map(may_split if spread else unknown_in, values)), None
        )
        if unknown:
            return [unknown_value(unknown if unknown.unset else unknown.derived())]
        start, *length = (bound for bound in bounds if isinstance(bound, int))
        if parameter.name in ("@", "*"):
            values = [self._shell.state.name, *values]
        size = len(values) if spread else len(text_of(values[0]))
        start += size if start < 0 else 0
        end = size if not length else start + length[0] if length[0] >= 0 else size + length[0]
        if start < 0:
            start = end = 0
        return values[start:end] if spread else [part(values[0], start, end)]

    def _edited(self, parameter: Parameter, value: Value) -> Value:
        operator, text, unknown = parameter.operator, text_of(value), unknown_in(value)
        if operator[0] in "^," and not parameter.operands[0]:
            change, count = str.upper if operator[0] == "^" else str.lower, len(operator) - 1
            head = value if count else part(value, 0, 1)
            changed = tuple(p._replace(text=change(p.text), at=None) for p in head)
            return changed + (() if count else part(value, 1))
        if unknown and unknown.unset and not text.strip(UNKNOWN):
            return value
        if operator == "@" and text_of(self.value(parameter.operands[0])) == "Q" and not unknown:
            return _recomputed(shlex.quote(text), value)
        regex = self.pattern(parameter.operands[0]) if operator[0] in "#%/" else None
        if isinstance(regex, Unknown):
            return unknown_value(regex.derived())
        pattern = patterns.compiled(regex, len(text))
        if pattern is None:
            return unknown_value(
                self._shell.unknown(f"this form of ${{{parameter.name}}} is not read")
            )
        self._shell.spend(len(text) // 256)
        if operator[0] == "/":
            result = self._replaced(parameter, pattern, value)
        else:
            result = _trimmed(operator, pattern, value)
        # Only the longest match is sure to end where it does whatever the unknown part holds.
        if unknown and not unknown_in(result) and operator not in ("##", "%%"):
            return unknown_value(unknown.derived())
        return result

    def _replaced(self, parameter: Parameter, pattern: re.Pattern[str], value: Value) -> Value:
        text, operator = text_of(value), parameter.operator
        new = self.value(parameter.operands[1]) if len(parameter.operands) > 1 else ()
        if operator == "/#":
            matches = [pattern.match(text)]
        elif operator == "/%":
            matches = [re.search(f"(?:{pattern.pattern})\\Z", text, re.DOTALL)]
        else:
            found = [m for m in pattern.finditer(text) if m[0] or (pattern.pattern and not text)]
            matches = list(found if operator == "//" else found[:1])
        self._shell.spend(len(matches) * (len(value) + len(new)) // 16)
        pieces: list[Piece] = []
        position = 0
        for match in filter(None, matches):
            pieces += [*part(value, position, match.start()), *new]
            position = match.end()
        return (*pieces, *part(value, position))


def _trimmed(operator: str, pattern: re.Pattern[str], value: Value) -> Value:
    text = text_of(value)
    cuts = range(len(text) + 1)
    for cut in reversed(cuts) if operator in ("##", "%") else cuts:
        if operator[0] == "#" and pattern.fullmatch(text, 0, cut):
            return part(value, cut)
        if operator[0] == "%" and pattern.fullmatch(text, cut):
            return part(value, 0, cut)
    return value

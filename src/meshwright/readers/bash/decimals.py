"""The decimal arithmetic of `bc`, `expr` and `awk`."""

import re
from fractions import Fraction

from meshwright.readers.bash.arithmetic import COMPARISONS, NotComputable


def decimal_value(text: str, scale: int | None) -> tuple[Fraction, int]:
    """Return an expression's value and its decimal places, as `bc` has them at some `scale`.

    Without a scale, division is exact.
    """
    tokens = ["", *reversed(re.findall(r"\d+\.?\d*|\.\d+|[<>=!]=|\S", text))]
    levels = {**dict.fromkeys(COMPARISONS, 0), "+": 1, "-": 1, "*": 2, "/": 2, "%": 2, "^": 3}

    def parse(lowest: int) -> tuple[Fraction, int]:
        token = tokens.pop()
        if token == "-":
            value, places = parse(4 if scale is not None else 3)
            value = -value
        elif token == "(":
            value, places = parse(0)
            if tokens.pop() != ")":
                raise NotComputable
        elif re.fullmatch(r"(?=.*\d)[\d.]{1,40}", token):
            value, places = Fraction(token), len(token.partition(".")[2])
        else:
            raise NotComputable
        while levels.get(tokens[-1], -1) >= lowest:
            sign = tokens.pop()
            value, places = _decimal_step(
                sign, (value, places), parse(levels[sign] + (sign != "^")), scale
            )
        return value, places

    result = parse(0)
    if tokens != [""]:
        raise NotComputable
    return result


def _decimal_step(
    sign: str, left: tuple[Fraction, int], right: tuple[Fraction, int], scale: int | None
) -> tuple[Fraction, int]:
    (a, a_places), (b, b_places) = left, right
    if sign in COMPARISONS:
        return Fraction(COMPARISONS[sign](a, b)), 0
    if sign in "+-":
        return a + b if sign == "+" else a - b, max(a_places, b_places)
    if sign == "*":
        value, places = a * b, min(a_places + b_places, max(scale or 0, a_places, b_places))
    elif sign == "/" and b:
        value, places = a / b, scale or 0
    elif sign == "%" and b and not (scale or a_places or b_places):
        value, places = a - b * int(a / b), 0
    elif sign == "^" and b.denominator == 1 and 0 <= b <= 64:
        value, places = a ** int(b), min(a_places * int(b), max(scale or 0, a_places))
    else:
        raise NotComputable
    if max(abs(value.numerator), value.denominator) > 10**200:
        raise NotComputable
    return (value if scale is None else Fraction(int(value * 10**places), 10**places)), places

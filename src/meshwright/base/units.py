"""Sizes, durations and lists, as people read and write them."""

import re
from collections.abc import Collection

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
DAY_S = 86400


def format_bytes(count: float) -> str:
    for size, unit in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1.00 s"
    if seconds < 1000:
        return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_duration(seconds: float) -> str:
    """Format the length of a run, or of a pause in it."""
    for size, unit in ((DAY_S, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.3g} s"


def format_names(names: Collection[str], most: int = 8) -> str:
    """Return the first few names in sorted order, and how many more there are."""
    shown = ", ".join(sorted(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


_COUNT_POWERS = {"t": 12, "b": 9, "g": 9, "m": 6, "k": 3, "": 0}


def format_count(count: float) -> str:
    """Format a number of tokens, as 1.5T or 300B."""
    for letter in "tbm":
        if count >= (size := 10 ** _COUNT_POWERS[letter]):
            return f"{count / size:,.2f}".rstrip("0").removesuffix(".") + letter.upper()
    return f"{count:,.0f}"


def parse_count(text: str) -> int:
    """Return the whole number in `1T`, `300B`, `20k`, `1.5e12` or `10,000`, else ValueError."""
    plain = text.strip().lower()
    # In `1,500B` the comma may be a decimal one, so grouped digits take no suffix.
    if re.fullmatch(r"[1-9][0-9]{0,2}([,_][0-9]{3})+", plain):
        plain = re.sub("[,_]", "", plain)
    pattern = r"([0-9]{1,20})(?:\.([0-9]{1,20}))?(?:e\+?([0-9]{1,2})| ?([kmbgt]))?"
    if found := re.fullmatch(pattern, plain):
        digits, decimals, exponent, letter = found.groups("")
        power = int(exponent or _COUNT_POWERS[letter])
        count, rest = divmod(int(digits + decimals) * 10**power, 10 ** len(decimals))
        if count and not rest:
            return int(count)
    raise ValueError(f"{text!r} is no whole number above 0, such as 5000, 300B, 1T or 1.5e12")


_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_UNIT_S = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `10m`, `1h30m`, `01:30:00` or `2-00:00:00`, else ValueError."""
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])", text):
        days, hours, minutes, seconds = map(int, clock.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60.0 + seconds
    text = re.sub(r"(second|minute|hour|day|week)s?", lambda word: word[0][0], text)
    part = rf"({_NUMBER}) ?(ms|sec|s|min|m|h|d|w) ?"
    if re.fullmatch(f"(?:{part})+", text):
        return sum(float(count) * _UNIT_S[unit] for count, unit in re.findall(part, text))
    raise ValueError("expected a duration such as 90s, 10m, 1h30m or 01:30:00")


def parse_bytes(text: str) -> int:
    """Return the bytes in `1024`, `200MiB` or `1.5 GB`, else ValueError. A bare `G` means GiB."""
    found = re.fullmatch(rf"({_NUMBER}) ?([kmgt]?)(ib|b|)", text.strip().lower())
    if not found:
        raise ValueError("expected a size such as 200MiB or 1.5GB")
    base = 1000 if found[3] == "b" else 1024
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))


def parse_share(text: str) -> float:
    """Return the share that `5%` or `0.05` means."""
    number = text.strip().removesuffix("%")
    try:
        share = float(number) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 <= share < 1000 or (share >= 1 and "%" not in text):
        raise ValueError("expected a share, such as 5% or 0.05")
    return share

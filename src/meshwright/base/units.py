"""Sizes and durations, as people read and write them."""

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40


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

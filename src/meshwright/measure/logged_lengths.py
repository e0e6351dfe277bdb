"""The lengths of prompts and responses that a run had, as keys of a job's `batch`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.measure.log import LogReader
from meshwright.measure.metrics import Summary, summarise
from meshwright.spec.lengths import quantiles_text

_LARGEST_LIST_BYTES = 2**24
_LENGTH = re.compile(r"\s*[0-9]{1,9}(\.0+)?\s*")
_SHARE_ABOVE_LONGEST = 0.56
"""The longest of n lengths is expected where about 0.56 / n of all lengths lie above it."""
_USUAL_COUNT = 1024


def logged_lengths(path: Path) -> dict[str, int | str]:
    """Return the means and quantiles in an RL log, or in a list of responses' lengths."""
    if not path.is_file():
        raise InputError("no such log", file=path)
    with suppress(InputError):  # A log may be large or compressed, and may hold any bytes.
        text = read_text(path, _LARGEST_LIST_BYTES).strip()
        is_array = text.startswith("[") and text.endswith("]")
        cells = text[1:-1].split(",") if is_array else text.split()
        if cells and all(map(_LENGTH.fullmatch, cells)):
            lengths = [max(float(each), 1) for each in cells]
            mean = round(fmean(lengths))
            return {"mean_response_len": mean, "response_quantiles": quantiles_text(lengths)}
    return summarised_lengths(summarise(LogReader().read(path)), path)


def summarised_lengths(summary: Summary, path: Path) -> dict[str, int | str]:
    """Return the means and quantiles in the summary of the log or run at `path`."""
    logged = summary.lengths
    if not logged.get("mean_response_len"):
        raise InputError(
            "it logs no lengths of responses",
            file=path,
            remedy="Give the log of an RL job, or a file with nothing but one length to a line.",
        )
    count = max((summary.global_batch or _USUAL_COUNT) * summary.used_steps, 1)
    found: dict[str, int | str] = {}
    for name in ("prompt", "response"):
        if mean := round(logged.get(f"mean_{name}_len", 0)):
            found[f"mean_{name}_len"] = mean
    if "max_response_len" in logged:
        found["response_quantiles"] = _tail(logged, count)
    return found


def _tail(logged: Mapping[str, float], count: float) -> str:
    """Return the quantile of the longest response, at which many may have been cut off."""
    longest = max(round(logged["max_response_len"]), 1)
    above = max(logged.get("clip_ratio", 0), _SHARE_ABOVE_LONGEST / count, 1e-6)
    # Rounding in the log must not put more responses at the cap than their mean allows.
    above = min(above, logged["mean_response_len"] / longest, 1)
    return f"p{100 * (1 - above):.4f}={longest}"

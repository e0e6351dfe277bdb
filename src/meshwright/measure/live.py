"""The progress of a job that is running, from the newest lines of its output."""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median

from meshwright.base.units import format_seconds
from meshwright.measure.dialect import Dialect, Line

_TAIL_BYTES = 16384
_LOOK_EVERY_S = 0.02

Mfu = Callable[[float, float | None, float | None], float | None]
"""Returns the MFU, given a step's seconds, tokens and sequences."""


class Meter:
    """Builds the progress line. It parses only the end of the output, so feeding it is cheap."""

    def __init__(self, dialects: Sequence[Dialect], mfu: Mfu | None = None) -> None:
        self._dialects = list(dialects)
        self._mfu = mfu
        self._latest: dict[str, float] = {}
        self._times: deque[float] = deque(maxlen=5)
        self._reached: tuple[float, float] | None = None
        self._waiting = b""
        self._looked = -math.inf

    def feed(self, chunk: bytes) -> None:
        self._waiting = (self._waiting + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if time.monotonic() - self._looked >= _LOOK_EVERY_S:
            self._parse_waiting()

    def _parse_waiting(self) -> None:
        text, self._waiting = self._waiting.decode(errors="replace"), b""
        self._looked = time.monotonic()
        for place, dialect in enumerate(self._dialects):
            roles = ("step", "aside", "evaluation")
            kinds = [line for line in dialect.lines.values() if line.role in roles]
            found = [(line, values) for line in kinds if (values := _newest(line, text))]
            if found:
                # The first kind of line wins where they differ.
                self._update({k: v for _, values in reversed(found) for k, v in values.items()})
            if any(line.role == "step" for line, _ in found):
                del self._dialects[place + 1 :]  # They would lose to this one.
                return

    def _update(self, values: dict[str, float]) -> None:
        step, now = values.get("step"), values.get("clock_s", self._looked)
        step_s = values.get("step_s") or values.get("phases_s")
        if not step_s and values.get("steps_per_s"):
            step_s = 1 / values["steps_per_s"]
        if step is not None and (self._reached is None or step != self._reached[0]):
            if not step_s and self._reached and step > self._reached[0]:
                step_s = (now - self._reached[1]) / (step - self._reached[0])
            self._reached = step, now
        if step_s and 0 < step_s < math.inf:
            self._times.append(step_s)
        self._latest |= values

    def line(self) -> str:
        """Return the step, its recent time, the loss and MFU; nothing before the first step."""
        if self._waiting:
            self._parse_waiting()
        values = self._latest
        parts = []
        if "step" in values:
            total = f"/{values['total_steps']:.0f}" if "total_steps" in values else ""
            parts.append(f"step {values['step']:.0f}{total}")
        mfu = values.get("mfu")
        if self._times:
            step_s = median(self._times) if len(self._times) > 2 else self._times[-1]
            parts.append(f"{format_seconds(step_s)}/step")
            if self._mfu:
                mfu = self._mfu(step_s, values.get("tokens"), values.get("global_batch")) or mfu
        for name in ("loss", "reward", "best", "eval_loss", "eval_reward"):
            if name in values:
                value = values[name] if math.isfinite(values[name]) else math.nan
                parts.append(f"{name} {value:.4g}")
        if mfu:
            parts.append(f"MFU {mfu:.1%}")
        return "  ".join(parts)


def _newest(line: Line, text: str) -> dict[str, float] | None:
    def is_marked(text: str) -> bool:
        return not line.marks or any(mark in text for mark in line.marks)

    if not is_marked(text):
        return None
    newest_first = filter(is_marked, reversed(re.split(r"[\r\n]+", text)))
    return next((values for each in newest_first if (values := line.read(each + "\n"))), None)

"""The line that the built-in engines print for each step, which the `meshwright` dialect reads."""

import json
from collections.abc import Mapping
from typing import Any

STEP_PREFIX = "[meshwright] "


def step_line(figures: Mapping[str, Any]) -> str:
    return STEP_PREFIX + json.dumps(_rounded(figures), ensure_ascii=False)


def _rounded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.7g}") if isinstance(value, float) else value

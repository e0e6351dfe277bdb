"""Which variables are secrets, and how their values are kept out of what we write."""

import json
import os
import re
from collections.abc import Collection, Mapping
from urllib.parse import quote

MASK = "[redacted]"
MIN_UNDECLARED_LENGTH = 8
"""A shorter value, as in `SORT_KEY=1`, would blank out ordinary text."""

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|JWT)$", re.IGNORECASE
)


def is_secret(name: str, declared: Collection[str] = ()) -> bool:
    return name in declared or _SECRET_NAME.search(name) is not None


def secrets_in(env: Mapping[str, str], declared: Collection[str] = ()) -> dict[str, str]:
    return {name: value for name, value in env.items() if is_secret(name, declared)}


class Redactor:
    """Blanks the secrets of an environment out of text, also where JSON or a URL escaped them."""

    def __init__(self, env: Mapping[str, str], declared: Collection[str] = ()) -> None:
        forms = set()
        for name, value in secrets_in(env, declared).items():
            if name in declared or len(value) >= MIN_UNDECLARED_LENGTH:
                # Output is handled line by line, so a key of several lines is matched that way.
                lines = [line.strip() for line in value.splitlines()]
                longest = max(map(len, lines), default=0)
                forms |= {x for x in lines if len(x) >= min(MIN_UNDECLARED_LENGTH, longest)}
                forms |= {json.dumps(value)[1:-1], quote(os.fsencode(value), safe="")}
        self._forms = sorted((os.fsencode(form) for form in forms if form), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)))
        self.longest = len(self._forms[0]) if self._forms else 0

    def data(self, data: bytes) -> bytes:
        # A plain search is many times faster than the pattern, and nearly always says no.
        if any(form in data for form in self._forms):
            return self._pattern.sub(MASK.encode(), data)
        return data

    def text(self, text: str) -> str:
        return os.fsdecode(self.data(os.fsencode(text)))

"""Marking the secrets in what was read, so that no word, setting or message shows them."""

import re
from collections.abc import Iterable

from meshwright.base.secrets import embedded_secrets, is_searched_for, secrets_in
from meshwright.readers.values import UNKNOWN, Value, Word, literal, part, shown, text_of

_NUMBER = re.compile(r"[\d._-]{,12}|[\d.]+e-?\d+|true|false|none|null", re.IGNORECASE)
_SUSPECT_NAME = re.compile("TOKEN|KEY|SECRET|PAT$|PAT_|CRED|JWT|PASS|PWD|AUTH|COOKIE")
_NAMED = re.compile(r"([\w.+-]+)=")
_SUSPECT_TEXT = re.compile(r"[\w+/=.~-]{12}|[=@]")


def concealed(value: Value, name: str = "") -> Value:
    """Return a value with its secrets marked. `name` is the variable, flag or key that holds it."""
    text = text_of(value)
    label = name.lstrip("-+").upper().replace("-", "_").replace(".", "_")
    if _SUSPECT_NAME.search(label) and _holds_secret(label, text, is_variable=name.isupper()):
        return _marked(value)
    if _SUSPECT_TEXT.search(text):
        for secret in embedded_secrets(text, name):
            for found in re.finditer(re.escape(secret), text):
                inside = _marked(part(value, *found.span()))
                value = part(value, 0, found.start()) + inside + part(value, found.end())
    return value


def concealed_words(words: Iterable[Word]) -> tuple[Word, ...]:
    """Return a command line with its secrets marked, such as the word after `--api-key`."""
    result, flag = [], ""
    for word in words:
        text = text_of(word.value)
        if named := _NAMED.match(text):
            inside = concealed(part(word.value, named.end()), named[1])
            value = part(word.value, 0, named.end()) + inside
        else:
            value = concealed(word.value, "" if text.startswith("-") else flag)
        result.append(Word(value, word.written) if any(p.secret for p in value) else word)
        flag = text if text.startswith("-") and not named else ""
    return tuple(result)


def masked(text: str, name: str = "") -> str:
    """Return a text, such as a comment or the value of the variable `name`, without its secrets."""
    return shown(concealed(literal(text), name))


def _holds_secret(label: str, text: str, *, is_variable: bool) -> bool:
    text = text.replace(UNKNOWN, "")
    if not text or not secrets_in({label: text}):
        return False
    if "PASS" in label and (is_variable or label.endswith("PASSWORD")):
        return True
    return not _NUMBER.fullmatch(text) and is_searched_for(label, text)


def _marked(value: Value) -> Value:
    return tuple(piece if piece.unknown else piece._replace(secret=True) for piece in value)

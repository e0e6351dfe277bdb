"""Checking a row of data, and bringing the columns of TRL, verl, ShareGPT and Alpaca to one form.

In that form a row has `text`, or a `prompt` with a `response`, with `chosen` and `rejected`, or
alone. Each of those but `text` is text, a list of messages or a list of token ids.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeGuard

from meshwright.base.errors import InputError
from meshwright.base.similar import shared_length

Row = dict[str, Any]
Kind = Literal["text", "sft", "dpo", "prompts"]

_CHATS = ("messages", "conversations")
_PROMPTS = ("prompt", *_CHATS, "instruction")
_RESPONSES = ("response", "completion", "output")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
COLUMNS = (
    *("text", *_PROMPTS, *_RESPONSES, "chosen", "rejected", "system", "input"),
    *TEMPLATE_COLUMNS,
)
"""The columns that mean something to the engines, and that `columns` can point elsewhere."""
KEYS: dict[Kind, tuple[str, ...]] = {
    "text": ("text",),
    "sft": ("prompt", "response"),
    "dpo": ("prompt", "chosen", "rejected"),
    "prompts": ("prompt",),
}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}
"""The roles that chat templates know, also by ShareGPT's names. Any other stays as it is."""
_SURROGATE = re.compile("[\ud800-\udfff]")


def usual_columns(kind: Kind) -> tuple[str, ...]:
    """Return the columns that this kind of row is made from, under all their usual names."""
    others = {"sft": (*_RESPONSES, "text"), "dpo": ("chosen", "rejected")}
    return ("text",) if kind == "text" else (*_PROMPTS, *others.get(kind, ()))


def missing_column(column: str, found: Collection[str], kind: Kind) -> InputError:
    remedy = f"It has {', '.join(map(str, list(found)[:12]))}. " if found else ""
    if kind == "text" and any(name in found for name in _PROMPTS):
        remedy = "For prompts with responses, set `flow: sft`."
    elif column in COLUMNS:
        remedy += f"To use another column, write {{path: ..., columns: {{{column}: NAME}}}}."
    return InputError(f"the row has no {column!r}", remedy=remedy.strip())


def is_chat(value: object) -> TypeGuard[list[Row]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


@dataclass(frozen=True)
class RowReader:
    """Turns rows as a source has them into checked rows of one kind."""

    kind: Kind
    columns: Mapping[str, str] = field(default_factory=dict)
    """The source's name for each of our columns that it names otherwise."""
    last_turn_only: bool = False
    """Whether a chat's earlier assistant turns are part of its prompt."""

    def check_columns(self, names: Collection[str]) -> None:
        """Refuse a table with these columns if none of its rows could be read."""
        examples: Row = dict.fromkeys(_CHATS, _chat("question", "answer"))
        examples |= {
            "chosen": "a b",
            "rejected": "a c",
            "tools": None,
            "chat_template_kwargs": None,
        }
        ours = {theirs: ours for ours, theirs in self.columns.items()}
        self.read({name: examples.get(ours.get(name, name), "text") for name in names})

    def read(self, given: object) -> Row:
        """Return the row in our form. A row of prompts also keeps its other columns."""
        keys = KEYS[self.kind]
        if not isinstance(given, dict):
            raise InputError(f"expected an object with {' and '.join(keys)}, found {given!r:.40}")
        row = self._renamed(given)
        if self.kind != "text":
            self._find_prompt(row)
        if self.kind == "sft" and "prompt" not in row and "text" in row:
            keys = ("text",)
        for key in keys:
            if key not in row and key not in given:
                raise missing_column(key, given, self.kind)
            row[key] = _checked_value(key, row.get(key))
        if "prompt" not in keys:
            return {"text": row["text"]}
        row |= {key: _template_value(key, row[key]) for key in TEMPLATE_COLUMNS if key in row}
        if self.kind != "prompts":
            return {key: row[key] for key in (*keys, *TEMPLATE_COLUMNS, "plain") if key in row}
        if isinstance(reward := row.get("reward_model"), dict) and "ground_truth" in reward:
            row.setdefault("ground_truth", reward["ground_truth"])
        return given | row

    def _renamed(self, given: Row) -> Row:
        for theirs in self.columns.values():
            if theirs not in given:
                raise missing_column(theirs, given, self.kind)
        # A column that the user names wins over one that merely has a usual name.
        displaced = {"plain"}
        for names in (_PROMPTS, _RESPONSES):
            if not self.columns.keys().isdisjoint(names):
                displaced.update(names)
        row = {key: value for key, value in given.items() if key not in displaced}
        row |= {ours: given[theirs] for ours, theirs in self.columns.items()}
        # Arrow fills in None for what only other rows have.
        return {key: value for key, value in row.items() if value is not None}

    def _find_prompt(self, row: Row) -> None:
        """Give the row a `prompt` and, for fine-tuning, a `response`, from whatever holds them."""
        if self.kind == "sft" and (name := next((x for x in _RESPONSES if x in row), None)):
            row["response"] = row[name]
        chat = next((name for name in _CHATS if name in row), None)
        # Some data sets have the first question as `prompt`, beside the whole chat.
        unanswered = self.kind == "sft" and "response" not in row
        if chat and ("prompt" not in row or unanswered):
            self._split_chat(row, _messages(chat, row[chat]))
        elif "prompt" not in row and "instruction" in row:
            row["prompt"] = _alpaca_prompt(row)
        elif "system" in self.columns and isinstance(row.get("prompt"), str):
            row["prompt"] = _with_system(row, _chat(row["prompt"]))
        if self.kind == "dpo" and "chosen" in row and "rejected" in row:
            self._split_pair(row)

    def _split_chat(self, row: Row, chat: list[Row]) -> None:
        if "messages" not in row or "system" in self.columns:
            chat = _with_system(row, chat)
        roles = [message["role"] for message in chat]
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        if self.kind != "sft":
            row["prompt"] = chat[:-1] if roles[-1] == "assistant" else chat
            return
        if not answers:
            raise InputError("the chat has no assistant's message to learn from")
        # A greeting before the user's first message answers nothing.
        asked = roles.index("user") if "user" in roles else 0
        first = next((index for index in answers if index > asked), answers[-1])
        start = answers[-1] if self.last_turn_only else first
        row["prompt"], row["response"] = chat[:start], chat[start : answers[-1] + 1]

    def _split_pair(self, row: Row) -> None:
        """Take the prompt out of `chosen` and `rejected`, where they both start with it."""
        chosen, rejected = (_checked_value(key, row[key]) for key in ("chosen", "rejected"))
        if is_chat(chosen) and is_chat(rejected):
            shared = shared_length(chosen[:-1], rejected[:-1])
            fuller = shared > 1 and not self.last_turn_only and not is_chat(row.get("prompt"))
            if shared and ("prompt" not in row or fuller):
                row["prompt"] = chosen[:shared]
            row["chosen"], row["rejected"] = chosen[shared:], rejected[shared:]
        elif "prompt" not in row and isinstance(chosen, str) and isinstance(rejected, str):
            # The cut falls before a space, since tokens start with theirs.
            common = chosen[: shared_length(chosen, rejected)]
            cut = max(common.rfind(" "), common.rfind("\n"))
            if cut := cut if cut > 0 else len(common):
                row |= {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}
                # It may end within the answer, so no chat template fits it.
                row["plain"] = True


def _chat(*contents: Any) -> list[Row]:
    """Return messages of the user and the assistant in turns."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]


def _with_system(row: Row, chat: list[Row]) -> list[Row]:
    if not row.get("system") or chat[0]["role"] == "system":
        return chat
    return [{"role": "system", "content": row["system"]}, *chat]


def _alpaca_prompt(row: Row) -> Any:
    for key in ("instruction", "input"):
        if not isinstance(row.get(key, ""), str):
            raise InputError(f"{key} is {row[key]!r:.40}", remedy="It should be text.")
    question = "\n\n".join(filter(None, (row["instruction"], row.get("input"))))
    history = row.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(x, list) or len(x) != 2 for x in history
    ):
        raise InputError(f"history is {history!r:.40}", remedy="It should be a list of pairs.")
    chat = _with_system(row, _chat(*(text for pair in history for text in pair), question))
    return chat if len(chat) > 1 else question


def _checked_value(key: str, value: Any) -> Any:
    if key == "prompt" and value in ("", []):
        raise InputError("the prompt is empty")
    if isinstance(value, str):
        if _SURROGATE.search(value):
            raise InputError(f"{key} holds half of a surrogate pair, which is no character")
        return value
    if key == "text":
        raise InputError(f"text is {value!r:.40}", remedy="It should be text.")
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return value
    return _messages(key, [value] if isinstance(value, dict) else value)


def _messages(key: str, value: Any) -> list[Row]:
    """Return a list of messages with `role` and `content`, also from ShareGPT's names for them."""
    messages = [_message(key, item) for item in value] if isinstance(value, list) else []
    if not messages or None in messages:
        kinds = "text, a list of messages with role and content, or a list of token ids"
        if key in _CHATS:
            kinds = "a list of messages with role and content"
        raise InputError(f"{key} is {value!r:.40}", remedy=f"It should be {kinds}.")
    return [message for message in messages if message]


def _message(key: str, given: object) -> Row | None:
    if not isinstance(given, dict):
        return None
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        if speaker == "function_call":
            call = {"type": "function", "function": _parsed(speaker, message.get("value"))}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        message["role"] = "tool" if speaker == "observation" else speaker
        message["content"] = message.pop("value", None)
    content = message.get("content", "" if message.get("tool_calls") else None)
    if is_chat(content):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{key} holds more than text, such as an image, which is not read")
        content = "".join(map(str, texts))
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        return None
    # A template would drop a turn of `User`, and one of `Assistant` would not be learned.
    role = _ROLES.get(message["role"].strip().lower(), message["role"])
    return message | {"role": role, "content": _checked_value(f"a message of {key}", content)}


def _parsed(key: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{key} is {value!r:.40}", remedy="Write it as JSON.") from None


def _template_value(key: str, value: Any) -> Any:
    """Return a row's `tools` or `chat_template_kwargs`, which may be written as JSON text."""
    value = _parsed(key, value or None)
    kind, name = (list, "a list of JSON schemas") if key == "tools" else (dict, "a map")
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{key} is {value!r:.40}", remedy=f"It should be {name}.")
    return value

"""Rendering chats with a model's template, and finding the assistant's part of the text.

No `{% generation %}` markers are needed. A turn is the difference between the chat up to its end
and the prompt that the model would get for it.
"""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from meshwright.base.errors import InputError
from meshwright.base.similar import shared_length
from meshwright.engines.builtin.data_rows import Row

_PLACEHOLDER = "\ue000\ue001"
_UNFINISHED_TAG = re.compile(r"[<\[][^>\]\s]*$")


class ChatTemplate:
    """A tokenizer's chat template, with the arguments of one row."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments

    def render(self, chat: list[Row], *, for_answer: bool = False) -> str:
        options = {**self._arguments, "tokenize": False, "add_generation_prompt": for_answer}
        try:
            return str(self._tokenizer.apply_chat_template(chat, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses {chat!r:.100}: {error}") from None

    def split(self, history: list[Row], answer: list[Row]) -> tuple[str, str]:
        """Return the text before an answer, and the answer's with what ends its turn."""
        prompt, whole = self.render(history, for_answer=True), self.render([*history, *answer])
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        blank = {"role": "assistant", "content": _PLACEHOLDER}
        head, _, tail = self.render([*history, blank]).partition(_PLACEHOLDER)
        before = _shared_start(head, whole)
        content = answer[0]["content"]
        if len(answer) == 1 and content.strip() and not _keeps(whole[len(before) :], content):
            # The template dropped the reasoning, which the model is to learn.
            return prompt, _without_overlap(prompt, content) + tail
        if whole.startswith(self.render(history)):
            # Only the opening of the turn differs, as when a prompt ends in <think>.
            before = _shared_start(prompt, whole)
            return before, whole[len(before) :]
        # The history reads otherwise once it has an answer, as when a system message moves.
        return prompt, whole[len(before) :]


def _shared_start(first: str, second: str) -> str:
    """Return what both start with, short of a tag that they end differently."""
    return _UNFINISHED_TAG.sub("", first[: shared_length(first, second)])


def _keeps(rendered: str, content: str) -> bool:
    """Return whether a template has kept all of a message, apart from white space."""
    return "".join(content.split()) in "".join(rendered.split())


def _without_overlap(prompt: str, content: str) -> str:
    """Drop a tag such as <think> from the start of `content`, if the prompt ends with it."""
    if (tag := re.match(r"\s*(<[^<>\s]+>)\s*", content)) and prompt.rstrip().endswith(tag[1]):
        return content[tag.end() :]
    return content

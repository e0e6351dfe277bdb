"""From a checked row to the token sequences that are learned from.

A sequence is one array. A token that is only context is stored as `~token`, which is negative.
"""

from typing import Any

import numpy as np

from meshwright.engines.builtin.data_rows import Row, is_chat
from meshwright.workloads.text import TextCodec, Tokens

DATA_VERSION = 2
"""How rows become samples. A checkpoint records it, and a resumed run keeps it.

Version 1 learns only the text of a chat's last message, and ignores a row's tools and arguments.
"""


def split_sequence(sequence: Tokens) -> tuple[Tokens, Tokens]:
    """Return the prompt and the response of a sequence that has one of each."""
    return ~sequence[sequence < 0], sequence[sequence >= 0]


class RowEncoder:
    def __init__(self, text: TextCodec, version: int = DATA_VERSION) -> None:
        self._text, self._version = text, version

    def stream(self, row: Row) -> Tokens:
        """Return the tokens of a document, or of a passage from a text file."""
        text = self._text
        if "passage" in row:
            return text.checked(text.encode(row["passage"]) + (text.end if row["ends"] else []))
        return text.checked(text.encode(row["text"], opens=True) + text.end)

    def prompt(self, row: Row) -> Tokens:
        return self._text.prompt(row["prompt"], row if self._version > 1 else None)

    def answered(self, row: Row, key: str) -> Tokens:
        """Return the row's prompt with the whole response under `key`."""
        text, response = self._text, row[key]
        if row.get("plain"):
            prompt = text.encode(row["prompt"], opens=True)
            return self._joined(prompt, text.encode(response) + text.end)
        chat = text.chat(row["prompt"])
        if chat and self._version > 1 and (answer := _as_messages(response)):
            return self._joined(*map(text.encode, text.template(row).split(chat, answer)))
        if is_chat(response):
            response = response[-1]["content"]
        return self._joined(self.prompt(row), text.response(row["prompt"], response))

    def fine_tuning(self, row: Row, seq_len: int) -> list[Tokens]:
        """Return a row's sequences. It stops at the first turn that passes `seq_len`."""
        if "prompt" not in row:
            tokens = self.stream(row)
            return [self._joined(tokens[:1], tokens[1:])]
        if (
            self._version > 1
            and is_chat(row["response"])
            and (chat := self._text.chat(row["prompt"]))
        ):
            return self._turns(row, chat, seq_len)
        return [self.answered(row, "response")]

    def _turns(self, row: Row, history: list[Row], seq_len: int) -> list[Tokens]:
        """Put each assistant turn after the very prompt that the model would get for it.

        Turns share a sequence while each prompt continues the text so far. Where the template
        rewrites earlier turns, as by dropping their reasoning, a new sequence starts.
        """
        text, template = self._text, self._text.template(row)
        sequences: list[Tokens] = []
        so_far = ""
        for message in row["response"]:
            if message["role"] == "assistant" and message.get("weight") != 0:
                prompt, answer = template.split(history, [message])
                context = text.encode(prompt)
                if sequences and prompt.startswith(so_far):
                    earlier = sequences.pop()
                    if context[: len(earlier)] == np.maximum(earlier, ~earlier).tolist():
                        context = context[len(earlier) :]
                    else:
                        context = text.encode(prompt[len(so_far) :])
                    turn = self._joined(context, text.encode(answer))
                    sequences.append(np.concatenate([earlier, turn]))
                else:
                    sequences.append(self._joined(context, text.encode(answer)))
                so_far = prompt + answer
                if len(sequences[-1]) > seq_len:
                    break
            history = [*history, message]
        return sequences

    def _joined(self, context: Any, learned: Any) -> Tokens:
        return np.concatenate([~self._text.checked(context), self._text.checked(learned)])


def _as_messages(response: Any) -> list[Row]:
    if isinstance(response, str):
        return [{"role": "assistant", "content": response}]
    return response if is_chat(response) else []

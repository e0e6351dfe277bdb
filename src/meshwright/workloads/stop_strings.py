"""Stop strings: text that ends a response, however it is cut into tokens."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from meshwright.base.errors import InputError
from meshwright.workloads.sequences import Ids

# Some tokenizers decode a token by what precedes it, as in dropping the space that starts a text.
_CONTEXT_TOKENS = 4


class StopWatcher:
    """Decodes a batch's responses token by token, to find the token that completes a stop string.

    Only a response's own text counts, special tokens included, and never its prompt's.
    """

    def __init__(self, strings: Sequence[str], tokenizer: Any, prompts: Sequence[Ids]) -> None:
        self._strings, self._longest = strings, max(map(len, strings))
        self._tokenizer: Any = getattr(tokenizer, "backend_tokenizer", None)
        if self._tokenizer is None:
            raise InputError(
                "stop strings need a tokenizer that has a tokenizer.json",
                remedy="Name one in settings.tokenizer, or leave `stop` out.",
            )
        self._streams = [
            DecodeStream([int(token) for token in prompt[-_CONTEXT_TOKENS:]], False)
            for prompt in prompts
        ]
        self._tails = [""] * len(prompts)

    def ends(self, row: int, token: int) -> bool:
        """Add a token to a row's response, and return whether it completes a stop string."""
        # A token that holds only part of a character gives no text yet.
        text = self._tails[row] + (self._streams[row].step(self._tokenizer, token) or "")
        self._tails[row] = text[-self._longest :]
        return any(string in text for string in self._strings)

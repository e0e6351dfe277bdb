"""Tokenizing text and chats."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from meshwright.base.errors import InputError
from meshwright.engines.builtin.data_rows import Row, is_chat
from meshwright.engines.builtin.digests import json_digest
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.spec.model import Model
from meshwright.workloads.chats import ChatTemplate
from meshwright.workloads.models import loading

Tokens = NDArray[np.int32]


class TextCodec:
    """A model's tokenizer, loaded on first use. A fresh model without one reads bytes."""

    def __init__(
        self,
        model: Model,
        tokenizer: str = "",
        chat_template: bool = True,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._source = model, tokenizer or model.source
        self._chat_template, self._arguments = chat_template, template_arguments or {}

    @classmethod
    def of(cls, model: Model, settings: CommonSettings) -> "TextCodec":
        return cls(model, settings.tokenizer, settings.chat_template, settings.chat_template_kwargs)

    @cached_property
    def tokenizer(self) -> Any:
        if not self._source:
            return _byte_tokenizer()
        with loading("tokenizer", self._source):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._source)
        # Without its files, transformers may build a tokenizer that knows no word.
        if not tokenizer("a", add_special_tokens=False).input_ids:
            raise InputError(
                f"{self._source} has no tokenizer", remedy="Name one in settings.tokenizer."
            )
        return tokenizer

    @cached_property
    def known_tokenizer(self) -> Any:
        """The tokenizer, or None: a model that learns from token ids or images may have none."""
        if not self._source and (self._model.vocab < 256 or self._model.architecture.encoder):
            return None
        with suppress(InputError):
            return self.tokenizer
        return None

    @property
    def end(self) -> list[int]:
        """The EOS token, as a list that is empty if there is none."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def checked(self, ids: Any) -> Tokens:
        tokens = np.asarray(ids)
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self._model.vocab:
            outside = tokens.min() if tokens.min() < 0 else tokens.max()
            raise InputError(
                f"the token {outside} lies outside the {self._model.vocab} tokens of "
                f"{self._model.name}",
                remedy="The model's vocab must cover its tokenizer; bytes need 256.",
            )
        return tokens.astype(np.int32)

    def encode(self, text: str, *, opens: bool = False) -> list[int]:
        """Tokenize `text`. If it `opens` a document, add the special tokens such as BOS."""
        ids: list[int] = self.tokenizer(text, add_special_tokens=opens, verbose=False).input_ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def digest(self) -> str:
        """Return a digest of all that decides which tokens a row becomes."""
        if self.known_tokenizer is None:
            return json_digest([self._model.vocab])
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else self.tokenizer.get_vocab()
        template = (self._chat_template, self.tokenizer.chat_template, repr(self._arguments))
        return json_digest([rules, template, self.end, self._model.vocab])

    def unused_arguments(self) -> list[str]:
        """Return the names among the chat template's arguments that it never mentions."""
        return [name for name in self._arguments if name not in str(self.tokenizer.chat_template)]

    def template(self, row: Row) -> ChatTemplate:
        """Return the chat template, with a row's own arguments and tools on top of the run's."""
        tools = {"tools": row["tools"]} if row.get("tools") else {}
        own = row.get("chat_template_kwargs") or {}
        own = {name: value for name, value in own.items() if value is not None}
        return ChatTemplate(self.tokenizer, {**self._arguments, **tools, **own})

    def prompt(self, prompt: Any, row: Row | None = None) -> Tokens:
        """Return the tokens of text, messages or token ids, up to where the response starts."""
        if chat := self.chat(prompt):
            return self.checked(self.encode(self.template(row or {}).render(chat, for_answer=True)))
        return self.checked(self.encode(prompt, opens=True) if isinstance(prompt, str) else prompt)

    def response(self, prompt: Any, response: Any) -> Tokens:
        """Return the tokens of a response to `prompt`, with its EOS or end-of-turn tokens."""
        if not isinstance(response, str):
            return self.checked(response)
        if chat := self.chat(prompt):
            template = self.template({})
            opening = template.render(chat, for_answer=True)
            whole = template.render([*chat, {"role": "assistant", "content": response}])
            if whole.startswith(opening):
                return self.checked(self.encode(whole[len(opening) :]))
        return self.checked(self.encode(response) + self.end)

    def chat(self, prompt: Any) -> list[Row]:
        """Return a prompt's messages, or none if it does not go through the chat template."""
        if isinstance(prompt, str):
            templated = self._chat_template and self.tokenizer.chat_template
            return [{"role": "user", "content": prompt}] if templated else []
        if not is_chat(prompt):
            return []
        if not self.tokenizer.chat_template:
            raise InputError(
                f"the data holds messages, but {self._model.name} has no chat template",
                remedy="Write the prompts as text, or name a chat model in settings.tokenizer.",
            )
        return list(prompt)


def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)

"""Models behind OpenAI-compatible endpoints, with retries, token budgets and weights."""

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from random import Random
from typing import Any
from urllib.parse import urlsplit

import openai

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.search_record import SearchRecord
from meshwright.base.secrets import MASK
from meshwright.engines.evolve.settings import EndpointSettings
from meshwright.workloads.evolve.talk import BudgetSpent, ModelUnavailable, Question, Reply

_OPENAI = "https://api.openai.com/v1"
_TEMPLATE_TOKENS = 64
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
_PERMANENT_ERRORS = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)


class TokenBudget:
    """A token limit. Requests reserve their maximum cost, so concurrent ones cannot exceed it."""

    def __init__(self, name: str, limit: int | None, record: SearchRecord, stored_as: str) -> None:
        self._name, self._limit, self._record, self._stored_as = name, limit, record, stored_as
        self.spent = record.read_usage(stored_as)
        self._held = 0
        self._changed = threading.Condition()

    def hold(self, tokens: int) -> None:
        with self._changed:
            while self._limit and self.spent + self._held + tokens > self._limit:
                if not self._held:
                    raise BudgetSpent(
                        f"the {self._name} has used {self.spent:,} of its {self._limit:,} tokens, "
                        f"and the next request could take {tokens:,}"
                    )
                self._changed.wait()
            self._held += tokens

    def settle(self, held: int, used: int) -> None:
        with self._changed:
            self._held -= held
            self.spent += used
            self._changed.notify_all()
            if used:
                self._record.write_usage(self._stored_as, self.spent)


class EndpointModel:
    def __init__(self, name: str, endpoint: EndpointSettings, budget: TokenBudget) -> None:
        self._name, self._endpoint = name, endpoint
        url = endpoint.url or os.environ.get("OPENAI_BASE_URL") or _OPENAI
        self._host = urlsplit(url).netloc.rpartition("@")[2]
        is_openai = self._host == urlsplit(_OPENAI).netloc
        # OpenAI's key goes to no other server unasked, and no placeholder goes anywhere.
        variable = endpoint.key_from or ("OPENAI_API_KEY" if is_openai or not endpoint.url else "")
        key = os.environ.get(variable, "").strip()
        if not key and (endpoint.key_from or is_openai):
            raise InputError(
                f"the {name} needs a key in {variable}, which is not set",
                remedy=f"Export it, and add `secrets: [{variable}]` to the recipe.",
            )
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key or "unsent",
            timeout=endpoint.timeout,
            max_retries=endpoint.retries,
        )
        self._request: dict[str, Any] = {
            "model": endpoint.model,
            "max_completion_tokens" if is_openai else "max_tokens": endpoint.max_tokens,
            "temperature": openai.omit if endpoint.temperature is None else endpoint.temperature,
            "extra_body": endpoint.options,
            "extra_headers": {} if key else {"Authorization": openai.omit},
        }
        self._key = key
        self._slots = threading.Semaphore(endpoint.concurrency)
        self._budget = budget

    def ask(self, question: Question) -> Reply:
        """The client retries time-outs, 429s and 5xx. Malformed replies are retried here."""
        text = question.text
        if question.opening:
            text += f"\nStart your answer with: {question.opening}"
        for attempt in range(self._endpoint.retries + 1):
            if attempt:
                time.sleep(min(_FIRST_PAUSE_S * 2 ** (attempt - 1), _LONGEST_PAUSE_S))
            with self._slots:
                if (answer := self._complete(text)) is not None:
                    return Reply(answer)
        raise ModelUnavailable(f"the {self._name} at {self._host} sent no well-formed reply")

    def _complete(self, text: str) -> str | None:
        # No tokenizer makes more tokens than there are bytes.
        most = len(text.encode(errors="replace")) + _TEMPLATE_TOKENS + self._endpoint.max_tokens
        self._budget.hold(most)
        used = 0
        try:
            messages: Any = [{"role": "user", "content": text.encode(errors="replace").decode()}]
            raw = self._client.chat.completions.with_raw_response.create(
                messages=messages, **self._request
            )
            answer, used = _read(raw, text)
            return answer
        except openai.APIError as error:
            cause = f"{error} {error.body or ''}".strip()
            cause = cause.replace(self._key, MASK) if self._key else cause
            failure = MeshwrightError if isinstance(error, _PERMANENT_ERRORS) else ModelUnavailable
            raise failure(f"the {self._name} at {self._host} failed: {cause:.500}") from None
        finally:
            self._budget.settle(most, used)


class Ensemble:
    """Gives each question to one endpoint, drawn by weight, and to another if that one fails."""

    def __init__(
        self, part: str, endpoints: Mapping[str, EndpointSettings], record: SearchRecord
    ) -> None:
        self._endpoints = {key: each for key, each in endpoints.items() if each.weight}
        self._models: dict[str, EndpointModel] = {}
        for key, endpoint in self._endpoints.items():
            name = f"{part} {endpoint.model}" if len(endpoints) > 1 else part
            budget = TokenBudget(name, endpoint.token_budget, record, key)
            self._models[key] = EndpointModel(name, endpoint, budget)
        self._reported: set[str] = set()

    def ask(self, question: Question) -> Reply:
        rng, left = Random(question.seed), dict(self._endpoints)
        errors: dict[str, ModelUnavailable] = {}
        while left:
            (key,) = rng.choices(list(left), [each.weight for each in left.values()])
            endpoint = left.pop(key)
            try:
                reply = self._models[key].ask(question)
            except ModelUnavailable as error:
                errors[key] = error
                continue
            self._warn_of(errors)
            return replace(reply, model=endpoint.model) if len(self._models) > 1 else reply
        # A search ends as a success only when every budget is spent.
        raise min(errors.values(), key=lambda error: isinstance(error, BudgetSpent))

    def _warn_of(self, errors: Mapping[str, ModelUnavailable]) -> None:
        for key in errors.keys() - self._reported:
            self._reported.add(key)
            print(f"warning: another endpoint stands in, since {errors[key]}", flush=True)


def _read(raw: Any, question: str) -> tuple[str | None, int]:
    """Return the answer, or None if the reply is malformed, and the tokens that it cost."""
    answer, used = None, None
    try:
        completion = raw.parse()
        used = getattr(getattr(completion, "usage", None), "total_tokens", None)
        choice = completion.choices[0]
        # A model that spent all its tokens on thinking has answered, with nothing.
        answer = choice.message.content or ("" if choice.finish_reason == "length" else None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    answer = answer if isinstance(answer, str) else None
    # Servers that do not count are charged a token for every three characters.
    return answer, used if type(used) is int and used > 0 else len(question + (answer or "")) // 3

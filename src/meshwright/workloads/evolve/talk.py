"""The interface between the search and its language models: questions, replies and advice."""

import re
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol


class ModelUnavailable(Exception):
    """A model could not be reached. That is no fault of the sample."""


class BudgetSpent(ModelUnavailable):
    """The model's token budget does not cover the next request."""


class UnusableAnswer(Exception):
    """An answer holds no program."""


@dataclass(frozen=True)
class Question:
    text: str
    seed: int
    opening: str = ""
    """The first words of the answer. A local model goes on from them."""


@dataclass(frozen=True)
class Reply:
    """A model's answer to one prompt of a search."""

    text: str
    trace: Any = None
    """What a local model needs in order to learn from this reply."""
    model: str = ""
    """Which model answered, where several could have."""


class LanguageModel(Protocol):
    def ask(self, question: Question) -> Reply:
        """Wait for the answer. Many threads call this at once."""


@dataclass
class Conversation:
    """One sample's questions and answers, and all else that goes into its transcript."""

    advisor: LanguageModel
    implementer: LanguageModel
    name: str
    entries: list[tuple[str, str]] = field(default_factory=list)
    trace: Any = None

    def rng(self) -> Random:
        """Return a random generator that is the same at this point after a resume."""
        return Random(f"{self.name} {len(self.entries)}")

    def ask_advisor(self, text: str, opening: str = "") -> str:
        answer, self.trace = self._ask(self.advisor, "advisor", text, opening)
        return answer

    def ask_implementer(self, text: str) -> str:
        return self._ask(self.implementer, "implementer", text, "")[0]

    def _ask(self, model: LanguageModel, whom: str, text: str, opening: str) -> tuple[str, Any]:
        seed = self.rng().getrandbits(31)
        self.entries.append((f"to the {whom}", text))
        reply = model.ask(Question(text, seed, opening))
        author = f"{whom} ({reply.model})" if reply.model else whom
        self.entries.append((f"from the {author}", reply.text))
        # Some templates open the thinking themselves, so only its end shows.
        answer = re.sub(r"<think>.*", "", reply.text.rpartition("</think>")[2], flags=re.S)
        return answer.encode(errors="replace").decode().replace("\r\n", "\n"), reply.trace


@dataclass(frozen=True)
class Advice:
    hypotheses: tuple[str, ...]
    chosen: int
    experiment: str


@dataclass(frozen=True)
class IdeaUpdate:
    hypotheses: tuple[tuple[str, int | None], ...]
    """Each one's description, and the idea that it joins."""
    note: str = ""


@dataclass(frozen=True)
class FailedAttempt:
    """A program that failed, and why."""

    source: str
    message: str

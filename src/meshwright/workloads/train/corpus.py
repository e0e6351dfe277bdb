"""The train engine's samples. Each depends only on its place in the run, not on the layout."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshwright.base.errors import InputError
from meshwright.engines.builtin.data_formats import data_format
from meshwright.engines.builtin.data_sources import DataSource, locate
from meshwright.engines.builtin.train import TrainSettings, packs_rows
from meshwright.spec.flow import Call
from meshwright.workloads.data.order import visit
from meshwright.workloads.data.prepared import PreparedData
from meshwright.workloads.loop import RankContext
from meshwright.workloads.models import seed_of
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.sequences import MarkedSequences, Sequences
from meshwright.workloads.text import TextCodec, Tokens

# The plan's length is worth a remark once the data's differs by this factor.
_LENGTH_TOLERANCE = 1.25


class Corpus(Protocol):
    count: int
    """The samples in an epoch; 0 if they are synthetic."""

    def sizes(self, places: list[int]) -> tuple[int, int]:
        """Return how many tokens these samples hold, and how many terms their loss has."""

    def loss(self, net: ParallelModel, places: list[int]) -> Tensor:
        """Return the summed loss of these samples."""


def open_corpus(
    context: RankContext[TrainSettings], text: TextCodec, held_out: DataSource | None = None
) -> Corpus:
    """Return the samples to learn from or, if given, the `held_out` ones in their order."""
    settings, (call,) = context.settings, context.flow.calls
    if call.model.architecture.encoder:
        return SyntheticImages(call, settings.seed)
    if (source := held_out or settings.data) is None:
        return Windows(call, settings.seed, text, None)
    if context.flow.name == "sft":
        data = PreparedData(
            context,
            text,
            source,
            "sft",
            call.seq_len,
            held_out=held_out is not None,
            last_turn_only=settings.assistant_turns == "last",
            packed=packs_rows(call) and not held_out,
        )
        if not held_out:
            context.world.say(f"{source}: {_describe(data, call)}")
        return Responses(data)
    kind, paths = locate(source, Path())
    if kind == "files" and data_format(paths[0]) == "tokens":
        stream = _mapped(paths[0])
    else:
        data = PreparedData(context, text, source, "text", held_out=held_out is not None)
        stream = data.sequences.values
    if len(stream) <= call.seq_len:
        raise InputError(
            f"it holds {len(stream)} tokens, and one sequence takes {call.seq_len + 1}",
            file=str(source),
            remedy="Give more text, or a shorter batch.seq_len.",
        )
    return Windows(call, None if held_out else settings.seed, text, stream)


def _describe(data: PreparedData, call: Call) -> str:
    """Return the size of an epoch, and how to correct a plan that assumes other lengths."""
    sequences, tokens = len(data.sequences), len(data.sequences.values)
    if data.packs is not None:
        full = tokens / len(data.packs) / call.seq_len
        return f"{sequences} sequences in {len(data.packs)} packs, which are {full:.0%} full"
    mean, planned = round(tokens / sequences), call.mean_seq_len or call.seq_len
    found = f"{sequences} sequences of {mean} tokens on average"
    if max(mean / planned, planned / mean) < _LENGTH_TOLERANCE:
        return found
    return f"{found}, and the plan assumes {planned}; set batch.mean_seq_len: {mean}"


def _mapped(path: Path) -> NDArray[Any]:
    try:
        stream: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read it as a NumPy array: {error}", file=path) from None
    if stream.dtype.kind not in "iu":
        raise InputError(f"it holds {stream.dtype}, not token ids", file=path)
    return stream.reshape(-1)


class Windows:
    """Fixed-length windows of a token stream or, without one, synthetic tokens by Zipf's law."""

    def __init__(
        self, call: Call, seed: int | None, text: TextCodec, stream: NDArray[Any] | None
    ) -> None:
        self._call, self._seed, self._text, self._stream = call, seed, text, stream
        self.count = 0 if stream is None else -(-(len(stream) - 1) // call.seq_len)

    def sizes(self, places: list[int]) -> tuple[int, int]:
        return (len(places) * self._call.seq_len,) * 2

    def loss(self, net: ParallelModel, places: list[int]) -> Tensor:
        batch = Sequences.of([(window[:1], window[1:]) for window in map(self._window, places)])
        return net.cross_entropy(batch)

    def _window(self, place: int) -> Tokens:
        length, stream = self._call.seq_len, self._stream
        if stream is None:
            draws = np.random.default_rng(seed_of(self._seed, "tokens", place)).random(length + 1)
            return (self._call.model.vocab**draws - 1).astype(np.int32)
        (index,) = visit([place], self.count, self._seed)
        start = min(index * length, len(stream) - length - 1)
        return self._text.checked(stream[start : start + length + 1])


class Responses:
    """Sequences for fine-tuning, or packs of them. Only the responses count in the loss."""

    def __init__(self, data: PreparedData) -> None:
        self._data = data
        self.count = len(data.sequences if data.packs is None else data.packs)

    def _at(self, places: list[int]) -> list[Tokens]:
        indices = visit(places, self.count, self._data.seed)
        if (packs := self._data.packs) is not None:
            indices = [index for pack in indices for index in packs[pack].tolist()]
        return [self._data.sequences[index] for index in indices]

    def sizes(self, places: list[int]) -> tuple[int, int]:
        sequences = self._at(places)
        return sum(map(len, sequences)), sum(int((each >= 0).sum()) for each in sequences)

    def loss(self, net: ParallelModel, places: list[int]) -> Tensor:
        return net.cross_entropy(MarkedSequences.of_marked(self._at(places)))


class SyntheticImages:
    """Noise images with a colour offset for each class, so that the loss can fall."""

    count = 0

    def __init__(self, call: Call, seed: int) -> None:
        self._call, self._seed = call, seed
        shape = (call.model.vocab, call.model.channels, 1, 1)
        self._tints = torch.randn(shape, generator=self._generator("tints"))

    def _generator(self, use: object, device: torch.device | str = "cpu") -> torch.Generator:
        return torch.Generator(device).manual_seed(seed_of(self._seed, "images", use))

    def sizes(self, places: list[int]) -> tuple[int, int]:
        return len(places) * self._call.seq_len, len(places)

    def loss(self, net: ParallelModel, places: list[int]) -> Tensor:
        model = self._call.model
        shape = (len(places), model.channels, model.image_size, model.image_size)
        images = torch.empty(shape, device=net.device)
        for image, place in zip(images, places, strict=True):
            image.normal_(generator=self._generator(place, net.device))
        labels = torch.tensor([seed_of(self._seed, "class", p) % model.vocab for p in places])
        logits = net.root((images + self._tints[labels].to(net.device)).to(net.dtype)).float()
        return torch.nn.functional.cross_entropy(logits, labels.to(net.device), reduction="sum")

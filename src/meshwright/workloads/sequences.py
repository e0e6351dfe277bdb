"""A batch of prompts with their responses, and how it is packed for a pass through a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = Sequence[int] | NDArray[np.integer]
_LEAST_FILL = 0.8


@dataclass(frozen=True)
class Sequences:
    """Rows of a prompt, its response and padding, on the host.

    Whatever belongs to a token (log-probability, value, advantage) has the shape of `tokens`.
    """

    tokens: Tensor
    starts: Tensor
    """Where each response starts; at least 1."""
    ends: Tensor

    @classmethod
    def of(cls, pairs: Sequence[tuple[Ids, Ids]], width: int = 0) -> "Sequences":
        """Return the batch of some prompts and responses, padded to at least `width`."""
        starts = [len(prompt) for prompt, _ in pairs]
        ends = [len(prompt) + len(response) for prompt, response in pairs]
        tokens = np.zeros((len(pairs), max([width, *ends])), np.int64)
        for row, (prompt, response) in enumerate(pairs):
            tokens[row, : starts[row]] = prompt
            tokens[row, starts[row] : ends[row]] = response
        return cls(torch.from_numpy(tokens), torch.tensor(starts).long(), torch.tensor(ends).long())

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Tensor | slice) -> "Sequences":
        return Sequences(self.tokens[rows], self.starts[rows], self.ends[rows])

    @property
    def mask(self) -> Tensor:
        """True at the tokens of the responses."""
        columns = torch.arange(self.tokens.shape[1])
        return (columns >= self.starts[:, None]) & (columns < self.ends[:, None])

    def pairs(self) -> list[tuple[list[int], list[int]]]:
        rows = zip(self.tokens.tolist(), self.starts.tolist(), self.ends.tolist(), strict=True)
        return [(tokens[:start], tokens[start:end]) for tokens, start, end in rows]

    def repeats(self) -> Tensor:
        """True for each row that has the prompt of the row before."""
        in_prompt = torch.arange(self.tokens.shape[1]) < self.starts[:, None]
        prompts = self.tokens.where(in_prompt, -1)
        return torch.cat([torch.tensor([False]), (prompts[1:] == prompts[:-1]).all(1)])


@dataclass(frozen=True)
class MarkedSequences(Sequences):
    """Rows whose learned tokens need not be adjacent: a chat has the user's turns between them."""

    learned: Tensor

    @classmethod
    def of_marked(cls, sequences: Sequence[NDArray[np.int32]]) -> "MarkedSequences":
        """Return the batch, longest first, of rows in which a token of context is `~token`."""
        sequences = sorted(sequences, key=len, reverse=True)
        marked = np.full((len(sequences), len(sequences[0])), ~0, np.int64)
        for row, sequence in zip(marked, sequences, strict=True):
            row[: len(sequence)] = sequence
        learned = marked >= 0
        parts = (np.maximum(marked, ~marked), learned.argmax(1), list(map(len, sequences)), learned)
        return cls(*map(torch.as_tensor, parts))

    def __getitem__(self, rows: Tensor | slice) -> "MarkedSequences":
        return MarkedSequences(*(part[rows] for part in vars(self).values()))

    @property
    def mask(self) -> Tensor:
        return self.learned


class Packed:
    """Sequences as one row of tokens, without padding, and with each shared prompt only once.

    All layers but attention work token by token, on this row. Attention unpacks it.
    """

    def __init__(self, batch: Sequences, device: torch.device, *, last_only: bool = False) -> None:
        """Pick the output before each response token or, if `last_only`, at each last token."""
        lengths = batch.ends if last_only else batch.ends - 1
        width = int(lengths.max())
        rows, columns = torch.arange(len(batch)), torch.arange(width)
        # Sharing a prompt of one token would save nothing, and cost plain text its fast path.
        repeats = batch.repeats() & (batch.starts > 1)
        shared = repeats[:, None] & (columns < batch.starts[:, None])
        kept = (columns < lengths[:, None]) & ~shared
        places = kept.flatten().cumsum(0).view_as(kept) - 1
        places = places[rows.where(~repeats, 0).cummax(0).values].where(shared, places)
        picks = places[rows, lengths - 1] if last_only else places[batch.mask[:, 1 : width + 1]]

        self.ids = batch.tokens[:, :width][kept][None].to(device)
        self.positions = columns.expand_as(kept)[kept][None].to(device)
        self.picks = picks.to(device)
        """The places in the row whose outputs are wanted."""
        self.dense = bool(kept.all())
        """Whether all sequences are equally long and share nothing, so that unpacking is free."""
        # Rows for fine-tuning come longest first, and differ too much to be padded to one length.
        is_sorted = isinstance(batch, MarkedSequences)
        groups = _similar(lengths.tolist()) if is_sorted else [(slice(None), width)]
        self._shapes = [kept[rows, :width].shape for rows, width in groups]
        self._places = torch.cat([places[rows, :width].flatten() for rows, width in groups])
        self._kept = torch.cat([kept[rows, :width].flatten() for rows, width in groups])
        self._places, self._kept = self._places.to(device), self._kept.nonzero()[:, 0].to(device)

    def unpack(self, values: Tensor) -> list[Tensor]:
        """From [tokens, ...] to groups of [sequences, positions, ...], padded with real tokens."""
        values = values if self.dense else values.index_select(0, self._places)
        sizes = [shape.numel() for shape in self._shapes]
        parts = values.split(sizes) if len(sizes) > 1 else (values,)
        return [
            part.reshape(*shape, *values.shape[1:])
            for part, shape in zip(parts, self._shapes, strict=True)
        ]

    def pack(self, groups: Sequence[Tensor]) -> Tensor:
        parts = [group.flatten(0, 1) for group in groups]
        values = torch.cat(parts) if len(parts) > 1 else parts[0]
        return values if self.dense else values.index_select(0, self._kept)


def _similar(lengths: list[int]) -> list[tuple[slice, int]]:
    """Return runs of rows that need little padding to be equally long, each with that length."""
    groups, start = [], 0
    for row in range(1, len(lengths) + 1):
        if (
            row == len(lengths)
            or not _LEAST_FILL * lengths[start] <= lengths[row] <= lengths[start]
        ):
            groups.append((slice(start, row), lengths[start]))
            start = row
    return groups

"""The rl engine's prompts or pairs, and which of them an iteration takes."""

from collections.abc import Sequence

from meshwright.base.errors import InputError
from meshwright.engines.builtin.data_sources import DataSource
from meshwright.engines.builtin.rl import RLSettings
from meshwright.engines.builtin.rl_algorithm import read_algorithm
from meshwright.workloads.data.encoding import split_sequence
from meshwright.workloads.data.order import visit
from meshwright.workloads.data.prepared import PreparedData
from meshwright.workloads.loop import RankContext
from meshwright.workloads.sequences import Sequences
from meshwright.workloads.text import TextCodec


class Prompts:
    """The tokenized prompts. Every rank maps them all, so calls pass only row numbers."""

    def __init__(
        self, context: RankContext[RLSettings], text: TextCodec, held_out: DataSource | None = None
    ) -> None:
        """Open the prompts to learn from or, if given, the `held_out` ones."""
        settings, flow = context.settings, context.flow
        algorithm = read_algorithm(flow)
        call = algorithm.sampler or algorithm.actor
        if (source := held_out or settings.prompts) is None:
            raise InputError("the rl engine needs settings.prompts")
        self._seq_len = call.seq_len
        self.count = call.global_batch // (flow.samples_per_prompt if algorithm.sampler else 2)
        """The number of rows in an iteration. A DPO row has two sequences."""
        self.used = 0
        """How many rows the iterations so far have taken."""
        data = PreparedData(
            context,
            text,
            source,
            "prompts" if algorithm.sampler else "dpo",
            call.seq_len - call.response_len if algorithm.sampler else call.seq_len,
            held_out=held_out is not None,
            needed=None if held_out else settings.steps * self.count,
        )
        self.rows, self.tokens, self.columns = data.rows, data.sequences, data.columns
        self.size = len(self.tokens) if algorithm.sampler else len(self.tokens) // 2
        self.data_version, self.data_name, self._seed = data.version, data.name, data.seed

    def current(self, repeats: int = 1) -> list[int]:
        """Return the row of each sequence of this iteration."""
        rows = visit(range(self.used, self.used + self.count), self.size, self._seed)
        return [row for row in rows for _ in range(repeats)]

    def pairs(self, rows: Sequence[int] | None = None) -> Sequences:
        """Return DPO pairs, by default this iteration's: each chosen, then its rejected one."""
        rows = self.current() if rows is None else rows
        sides = [split_sequence(self.tokens[2 * row + side]) for row in rows for side in (0, 1)]
        return Sequences.of(sides, self._seq_len)

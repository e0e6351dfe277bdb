"""How one call is spread over its GPUs: one layout, or many as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Recompute = Literal["none", "selective", "full"]
RECOMPUTE: tuple[Recompute, ...] = get_args(Recompute)


@dataclass(frozen=True)
class Layout:
    """GPUs = dp x tp x pp x cp. Experts spread inside that, so `ep` can exceed `dp`."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    """Chunks of layers per pipeline rank."""
    cp: int = 1
    ep: int = 1
    zero: int = 0
    """3 shards everything, as FSDP does."""
    micro_batch: int = 1
    """Sequences per pass on one data-parallel rank; in generation, the most decoded at once."""
    recompute: Recompute = "none"

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    def __str__(self) -> str:
        degrees = [f"dp{self.dp}", f"tp{self.tp}", f"pp{self.pp}"]
        degrees += [f"{k}{v}" for k in ("vpp", "cp", "ep") if (v := getattr(self, k)) > 1]
        degrees += [f"zero{self.zero}"] if self.zero else []
        degrees += [f"mb{self.micro_batch}"]
        degrees += [f"{self.recompute}-recompute"] if self.recompute != "none" else []
        return " ".join(degrees)


LAYOUT_KEYS = tuple(field.name for field in fields(Layout))


@dataclass(frozen=True)
class Layouts:
    """Many layouts, a column per key. `recompute` holds positions in `RECOMPUTE`."""

    dp: Ints
    tp: Ints
    pp: Ints
    vpp: Ints
    cp: Ints
    ep: Ints
    zero: Ints
    micro_batch: Ints
    recompute: Ints

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> "Layouts":
        columns = {key: [getattr(layout, key) for layout in layouts] for key in LAYOUT_KEYS}
        columns["recompute"] = [RECOMPUTE.index(name) for name in columns["recompute"]]
        return cls(**{key: np.array(values, np.int64) for key, values in columns.items()})

    @classmethod
    def joined(cls, parts: Sequence["Layouts"]) -> "Layouts":
        return cls(*(np.concatenate([getattr(part, key) for part in parts]) for key in LAYOUT_KEYS))

    @property
    def gpus(self) -> Ints:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def lanes(self) -> Ints:
        """How many GPUs share one copy of the weights, and so can receive it side by side."""
        return np.where(self.zero == 3, self.gpus, np.maximum(self.tp, self.ep) * self.pp)

    @property
    def weight_keys(self) -> Ints:
        """A column per layout, equal where two layouts cut a model's weights in the same way."""
        return np.stack((self.gpus, self.tp, self.pp, self.cp, self.ep, self.zero == 3))

    def __len__(self) -> int:
        return len(self.dp)

    def take(self, rows: Ints | Mask) -> "Layouts":
        return Layouts(**{key: getattr(self, key)[rows] for key in LAYOUT_KEYS})

    def rows(self) -> list[Layout]:
        columns = {key: getattr(self, key).tolist() for key in LAYOUT_KEYS}
        columns["recompute"] = [RECOMPUTE[index] for index in columns["recompute"]]
        return list(map(Layout, *columns.values()))

    def row(self, index: int) -> Layout:
        return self.take(np.array([index])).rows()[0]

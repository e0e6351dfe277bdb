"""How a call is spread over its GPUs. Layouts, pins, recipes and flags share one list of keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any, Generic, Literal, TypeVar, get_args

from meshwright.base.errors import InputError
from meshwright.spec.declaration import Kind, option, options_of

Recompute = Literal["none", "selective", "full"]
RECOMPUTE: tuple[Recompute, ...] = get_args(Recompute)
MAX_DEGREE = 2**20

_Count = TypeVar("_Count")
_Recompute = TypeVar("_Recompute")
_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True, eq=False, repr=False)
class LayoutKeys(Generic[_Count, _Recompute]):
    """The keys of a parallel layout. Subclasses hold a value, an optional value or an array.

    GPUs = dp x tp x pp x cp. Experts spread inside that, so `ep` can exceed `dp`.
    """

    dp: _Count = option(1, "Data parallelism: how many ranks share the batch.", most=MAX_DEGREE)
    tp: _Count = option(
        1, "Tensor parallelism: how many GPUs split each layer's matrices.", most=MAX_DEGREE
    )
    pp: _Count = option(
        1, "Pipeline parallelism: how many stages split the layers.", most=MAX_DEGREE
    )
    vpp: _Count = option(
        1, "Virtual pipeline: chunks of layers per pipeline rank.", most=MAX_DEGREE, kinds=["train"]
    )
    cp: _Count = option(
        1,
        "Context parallelism: how many GPUs split each sequence.",
        most=MAX_DEGREE,
        kinds=["train", "inference"],
    )
    ep: _Count = option(1, "Expert parallelism: how many GPUs split the experts.", most=MAX_DEGREE)
    zero: _Count = option(
        0,
        "The ZeRO stage, 0 to 3. Stage 3 shards everything, as FSDP does.",
        least=0,
        most=3,
        kinds=["train"],
        searched={"train": (1, 2, 3, 0), "inference": (0, 3)},
    )
    micro_batch: _Count = option(
        1, "Sequences per pass on one data-parallel rank; in generation, the most decoded at once."
    )
    recompute: _Recompute = option(
        "none", "Which activations are recomputed.", kinds=["train"], searched={"train": RECOMPUTE}
    )
    fsdp_group: _Count = option(
        0,
        "Hybrid sharding: ZeRO shards over so many ranks, and replicates across such groups. 0 "
        "shards over all.",
        least=0,
        most=MAX_DEGREE,
        kinds=["train"],
    )
    recompute_layers: _Count = option(
        0,
        "Under full recomputation, how many layers of each pipeline chunk it covers. 0 is all.",
        least=0,
        most=MAX_DEGREE,
        kinds=["train"],
    )
    memory_percent: _Count = option(
        0,
        "The percentage of a GPU's memory that a serving engine takes. 0 is what its running "
        "sequences need, up to 90.",
        least=0,
        most=100,
        kinds=["generate"],
    )


LAYOUT_KEYS = tuple(each.name for each in fields(LayoutKeys))
DEGREE_KEYS = ("dp", "tp", "pp", "cp", "ep")
"""The keys that divide the work. The others are settings, which trade time for memory."""
_SETTINGS = [each for each in options_of(LayoutKeys) if each.name not in DEGREE_KEYS]


def enumerate_settings(
    kind: Kind, fixed: Mapping[str, Any], **candidates: Sequence[Any]
) -> list[dict[str, Any]]:
    """Return every combination of a layout's settings for a kind of call.

    A key takes its `fixed` value, or else each of its `candidates`, or else the `searched` values
    in its declaration.
    """
    axes = {each.name: each.searched.get(kind, [each.default]) for each in _SETTINGS} | candidates
    axes |= {key: [value] for key, value in fixed.items() if key in axes}
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


@dataclass(frozen=True)
class Layout(LayoutKeys[int, Recompute]):
    """How one call is spread over its GPUs: its parallel degrees, ZeRO stage and micro-batch."""

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    def __str__(self) -> str:
        degrees = [f"dp{self.dp}", f"tp{self.tp}", f"pp{self.pp}"]
        degrees += [f"{k}{v}" for k in ("vpp", "cp", "ep") if (v := getattr(self, k)) > 1]
        degrees += [f"zero{self.zero}"] if self.zero else []
        degrees += [f"fsdp-group{self.fsdp_group}"] if self.fsdp_group else []
        degrees += [f"mb{self.micro_batch}"]
        degrees += [f"{self.recompute}-recompute"] if self.recompute != "none" else []
        if self.recompute_layers:
            degrees[-1] += f"({self.recompute_layers})"
        degrees += [f"memory{self.memory_percent}%"] if self.memory_percent else []
        return " ".join(degrees)


def _default_to_none(cls: _Class) -> _Class:
    """Give each key of a layout the default None, before `dataclass` reads the class."""
    for each in fields(LayoutKeys):
        cls.__annotations__[each.name] = each.type
        setattr(cls, each.name, field(default=None, metadata=each.metadata))
    return cls


@dataclass(frozen=True)
@_default_to_none
class Pin(LayoutKeys[int | None, Recompute | None]):
    """The keys of a layout that the user fixes. The planner chooses those that are None."""

    first_gpu: int | None = option(None, "The call's first GPU, counted within the role.", least=0)
    gpus: int | None = option(None, "How many GPUs the call takes.")

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def replica_gpus(self) -> int:
        """The GPUs of one data-parallel replica, counting unpinned degrees as 1."""
        return (self.tp or 1) * (self.pp or 1) * (self.cp or 1)

    def layout_on(self, gpus: int) -> Layout:
        """Return the layout on `gpus` GPUs: dp fills them, and unpinned keys take defaults."""
        given = {key: value for key in LAYOUT_KEYS if (value := getattr(self, key)) is not None}
        x = Layout(**{"dp": max(1, gpus // self.replica_gpus), **given})
        if x.gpus != gpus:
            degrees = f"dp {x.dp} x tp {x.tp} x pp {x.pp} x cp {x.cp}"
            raise InputError(f"{degrees} = {x.gpus}, but there are {gpus} GPUs")
        return x

    def __or__(self, other: "Pin") -> "Pin":
        """Merge two pins. Where both fix a key, `other` wins."""
        return replace(self, **other.given)

    def for_kind(self, kind: Kind) -> "Pin":
        """Return the pin without the keys that do not apply to this kind of call."""
        return replace(self, **{o.name: None for o in options_of(Pin) if kind not in o.kinds})


def divisors(number: int, most: int) -> list[int]:
    """Return the degrees up to `most` that split `number` evenly."""
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]

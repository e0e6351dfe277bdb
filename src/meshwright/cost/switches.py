"""The traits of a framework that a user may override for one estimate or one row of runs."""

from dataclasses import dataclass

from meshwright.spec.declaration import option
from meshwright.spec.layout import MAX_DEGREE


@dataclass(frozen=True)
class Switches:
    """Each is a flag of `mw estimate` and a column, and replaces the `Traits` field of its name."""

    etp: int | None = option(
        None, "The experts' tensor-parallel degree. By default tp / ep.", least=0, most=MAX_DEGREE
    )
    sequence_parallel: bool | None = option(
        None, "Split the activations between layers over tp. By default as the framework does."
    )
    flash_attention: bool | None = option(
        None, "Use a fused attention kernel. By default as the framework does."
    )

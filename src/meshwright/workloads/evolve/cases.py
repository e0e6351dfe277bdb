"""The inputs on which a kernel is tried: a KernelBench problem's own, or TriMul's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from meshwright.workloads.evolve.tensors import map_floats

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TRIMUL_TOLERANCE = 0.02

# Batch, N and D.
_TRIMUL_TIMED = (
    *((2, 256, 128), (1, 768, 128), (2, 256, 384), (1, 512, 128)),
    *((1, 1024, 128), (1, 768, 384), (1, 1024, 384)),
)
_TRIMUL_TRIED = ((1, 32, 128), (2, 64, 256), (1, 128, 768), (1, 256, 128), (1, 1024, 768))


@dataclass(frozen=True)
class KernelCase:
    name: str
    inputs: Callable[[], Any]
    """Returns fresh arguments, on torch's default device."""
    timed: bool = False
    optional: bool = False
    """The inputs may lie outside what the reference accepts, and then the case is dropped."""
    seeded: bool = False
    """`inputs` can be pickled and follows from torch's seed alone, so a sandbox can repeat it."""


def draw(inputs: Callable[[], Any], seed: int, device: torch.device) -> Any:
    """Return a case's arguments on `device`, with torch's generators started from `seed`."""
    set_seed(seed, device)
    with device:
        return inputs()


def set_seed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def kernelbench_cases(problem: ModuleType, dtype: str | None, vary: bool) -> list[KernelCase]:
    def inputs(sign: int = 0) -> Any:
        values = problem.get_inputs()
        if sign:
            # One factor for a whole tensor, which keeps it symmetric, triangular or sparse.
            values = map_floats(lambda x: x * (sign * (0.3 + float(torch.rand(())) / 2)), values)
        return map_floats(lambda x: x.to(DTYPES[dtype]), values) if dtype else values

    cases = [KernelCase("", inputs, timed=True)]
    if vary:
        # Uniform inputs in [0, 1) let the identity pass for ReLU, and a constant for a mean.
        cases.append(KernelCase("smaller inputs", partial(inputs, 1), optional=True))
        cases.append(KernelCase("negative inputs", partial(inputs, -1), optional=True))
    return cases


def trimul_cases(sizes: Mapping[str, int]) -> list[KernelCase]:
    def case(shape: tuple[int, int, int], cauchy: bool, masked: bool, timed: bool) -> KernelCase:
        batch, n, dim = shape
        n, dim = min(n, sizes.get("max_n", n)), min(dim, sizes.get("max_dim", dim))
        name = f"B={batch} N={n} D={dim}{' Cauchy' if cauchy else ''}{' masked' if masked else ''}"
        inputs = partial(_trimul_inputs, batch, n, dim, sizes.get("hidden", 128), cauchy, masked)
        return KernelCase(name, inputs, timed, seeded=True)

    tried = [
        case(shape, cauchy, masked, False)
        for shape, cauchy, masked in product(_TRIMUL_TRIED, (False, True), (False, True))
        if shape[1] < 1024 or cauchy == masked
    ]
    timed = [case(shape, False, index % 2 == 1, True) for index, shape in enumerate(_TRIMUL_TIMED)]
    # Reduced sizes make some cases equal.
    return list({(each.name, each.timed): each for each in tried + timed}.values())


def _trimul_inputs(batch: int, n: int, dim: int, hidden: int, cauchy: bool, masked: bool) -> Any:
    # The type is stated, since a candidate may have changed the default in its sandbox.
    normal = partial(torch.randn, dtype=torch.float32)
    x = torch.empty(batch, n, n, dim, dtype=torch.float32)
    x = x.cauchy_(0, 2) if cauchy else x.normal_()
    mask = torch.randint(0 if masked else 1, 2, (batch, n, n)).float()
    weights: dict[str, Tensor] = {"to_out.weight": normal(dim, hidden) / hidden**0.5}
    for name in ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate"):
        weights[f"{name}.weight"] = normal(hidden, dim) / dim**0.5
    for name, width in (("norm", dim), ("to_out_norm", hidden)):
        weights[f"{name}.weight"], weights[f"{name}.bias"] = normal(2, width).unbind()
    return [(x, mask, weights, {"dim": dim, "hidden_dim": hidden})]

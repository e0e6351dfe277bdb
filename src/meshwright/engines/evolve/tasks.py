"""Loading a task: a folder with its own evaluator, a KernelBench problem, or TriMul."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from meshwright.base.errors import InputError, nearest
from meshwright.base.files import read_text
from meshwright.base.units import MIB
from meshwright.engines.builtin.settings import parse_settings
from meshwright.engines.evolve import kernels
from meshwright.engines.evolve.blocks import find_blocks, read_choices
from meshwright.engines.evolve.openevolve import (
    CONFIG_FOLDER,
    TASK_FILE,
    YAML_SUFFIXES,
    choose_config,
    read_config,
)
from meshwright.engines.interface import SettingError
from meshwright.recipe.fields import Duration, Name, RecipeSection
from meshwright.recipe.parse import read_layer
from meshwright.recipe.tree import Origin, typed

MAX_PROGRAM_BYTES = MIB
TRIMUL = "trimul"
_TRIMUL_PROGRAM = Path(__file__).parents[2] / "workloads" / "evolve" / "trimul_kernel.py"
_TRIMUL_SIZES = ("max_n", "max_dim", "hidden")
_PROGRAMS = ("initial_program.*", "initial.*", "init_program.*", "initial_prompt.*")
_EVALUATORS = ("evaluator.py", "evaluate.py")
NO_DESCRIPTION = "Improve the program."
_KERNEL_TARGET = 3.0
_KERNEL_GOAL = (
    "Make {entry} faster, with the same results as now. The score is its speedup over the "
    "original. You may write Triton, or CUDA or C++ through torch.utils.cpp_extension.load_inline. "
    "{keep} Do not change the inputs in place, catch exceptions or start threads."
)

Direction = Literal["maximize", "minimize"]


@dataclass(frozen=True)
class Task:
    kind: Literal["folder", "kernelbench", "trimul"]
    name: str
    program: str
    """The text that the search starts from."""
    description: str
    suffix: str = ".py"
    direction: Direction = "maximize"
    target: float | None = None
    timeout_s: float = 300
    # Of kernels:
    entry: str = ""
    reference: str = ""
    sizes: Mapping[str, Any] = field(default_factory=dict)
    # Of folders:
    evaluator: str = ""
    metric: str = ""
    cascade: tuple[float, ...] = ()
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    config: str = ""
    """The OpenEvolve config that was read."""


class TaskFile(RecipeSection):
    """The keys of a folder's task.yaml. docs/evolve.md explains them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    description: str = ""
    program: str = ""
    evaluator: str = ""
    metric: str = ""
    direction: Direction = "maximize"
    target: float | None = None
    timeout: Duration = 300
    cascade: tuple[float, ...] = (0.5, 0.75)
    choices: dict[Name, Annotated[tuple[str, ...], Field(min_length=2, max_length=1000)]] = {}  # noqa: RUF012


def load_task(
    name: str | Path, base: Path = Path(), sizes: Mapping[str, Any] | None = None
) -> Task:
    """Return the task at a path relative to `base`, or a built-in one. No task code is run."""
    path, sizes = (base / Path(name).expanduser()).absolute(), dict(sizes or {})
    if str(name) == TRIMUL:
        return _trimul(sizes)
    if not path.exists():
        remedy = f"A task is a folder or its config, a KernelBench problem file, or {TRIMUL}."
        raise InputError("no such task", file=path, remedy=remedy)
    if path.is_dir() or path.suffix in YAML_SUFFIXES:
        if sizes:
            raise InputError("sizes belong to kernel problems, and this is none", file=path)
        return _folder(path) if path.is_dir() else _folder_of(path)
    source = read_text(path, MAX_PROGRAM_BYTES)
    kernels.check_problem(source, sizes, path)
    source = kernels.with_sizes(source, sizes)
    keep = "Keep its signatures, and create its parameters in the same order."
    task = _kernel("kernelbench", kernels.first_program(source), "ModelNew", keep)
    return replace(task, name=path.stem, reference=source, sizes=sizes)


def _kernel(kind: Literal["kernelbench", "trimul"], program: str, entry: str, keep: str) -> Task:
    goal = _KERNEL_GOAL.format(entry=entry, keep=keep)
    return Task(kind, kind, program, goal, target=_KERNEL_TARGET, entry=entry, reference=program)


def _trimul(sizes: dict[str, Any]) -> Task:
    for name, value in sizes.items():
        if name not in _TRIMUL_SIZES:
            raise InputError(f"trimul has no size {name!r}", remedy=nearest(name, _TRIMUL_SIZES))
        if type(value) is not int or value < 2:
            raise InputError(f"trimul's {name} is {value!r}: expected a whole number from 2")
    keep = "It is timed at N from 256 to 1024 and D of 128 and 384, and may be off by 0.02."
    task = _kernel("trimul", read_text(_TRIMUL_PROGRAM), "custom_kernel", keep)
    return replace(task, sizes=sizes)


def _folder_of(config: Path) -> Task:
    folder = config.parents[1] if config.parent.name == CONFIG_FOLDER else config.parent
    return _folder(folder, None if config.name == TASK_FILE else config)


def _folder(folder: Path, config: Path | None = None) -> Task:
    stated = _read_task_file(folder / TASK_FILE)
    config = config or choose_config(folder, is_needed="description" not in stated)
    written = _checked((read_config(config) if config else {}) | stated)
    program = _find_file(folder, "program", written.program, _PROGRAMS)
    evaluator = _find_file(folder, "evaluator", written.evaluator, _EVALUATORS)
    source = read_text(program, MAX_PROGRAM_BYTES)
    find_blocks(source, program)
    kernels.parse(read_text(evaluator, MAX_PROGRAM_BYTES), evaluator)
    found = read_choices(source, written.choices)
    for name, values in written.choices.items():
        if name not in found:
            raise InputError(
                f"no editable line sets {name} to one of its choices, {', '.join(values)}",
                file=program,
                remedy=f"Write a line such as `{name} = {values[0]}` between the markers.",
            )
    return Task(
        "folder",
        folder.resolve().name,
        source,
        written.description.strip() or NO_DESCRIPTION,
        program.suffix,
        written.direction,
        written.target,
        written.timeout,
        evaluator=str(evaluator),
        metric=written.metric,
        cascade=written.cascade,
        choices=written.choices,
        config=str(config.relative_to(folder)) if config else "",
    )


def _find_file(folder: Path, key: str, stated: str, patterns: tuple[str, ...]) -> Path:
    if stated:
        return folder / stated
    for pattern in patterns:
        # One suffix, and no editor's backup.
        found = [p for p in sorted(folder.glob(pattern)) if p.name.partition(".")[2].isalnum()]
        if len(found) == 1:
            return found[0]
        if found:
            fault = f"both {found[0].name} and {found[1].name} could be the {key}"
            break
    else:
        fault = f"the task has no {key}: expected {' or '.join(patterns[:2])}"
    raise InputError(fault, file=folder, remedy=f"Name it in task.yaml, as `{key}: FILE`.")


def _read_task_file(path: Path) -> dict[str, tuple[Any, Origin]]:
    nodes = read_layer(path).items() if path.is_file() else ()
    # Choices go into the program as they are written: 1e-3, 08, true.
    return {key: (node if key == "choices" else typed(node), node.origin) for key, node in nodes}


def _checked(keys: Mapping[str, tuple[Any, Origin]]) -> TaskFile:
    try:
        return parse_settings(TaskFile, {key: value for key, (value, _) in keys.items()})
    except SettingError as error:
        _, origin = keys[error.key[1]]
        raise origin.error(error.message, error.remedy) from None

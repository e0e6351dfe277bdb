"""A program that a script starts: its arguments, its environment and the resources it asks for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from meshwright.readers.secrecy import concealed_words
from meshwright.readers.settings import Arguments, Setting, last_of, parse_arguments, setting_of
from meshwright.readers.values import Unknown, Value, Word

_NODES = {
    "torchrun": ("--nnodes", "--nnode"),
    "deepspeed": ("--num_nodes",),
    "accelerate": ("--num_machines",),
    "msrun": (),
    "slurm": ("--nodes",),
}
_PER_NODE = {
    "torchrun": ("--nproc_per_node", "--nproc"),
    "deepspeed": ("--num_gpus", "--num_accelerators"),
    "msrun": ("--local_worker_num",),
    "mpirun": ("-npernode", "--npernode", "-ppn", "--ppn", "-N", "-perhost", "--map_by"),
    "slurm": ("--ntasks_per_node", "--tasks_per_node"),
}
_IN_ALL = {
    "accelerate": ("--num_processes",),
    "msrun": ("--worker_num",),
    "mpirun": ("-np", "--np", "-n", "--n", "-c"),
    "slurm": ("--ntasks",),
}
_FAMILY = {"srun": "slurm", "sbatch": "slurm", "salloc": "slurm", "mpiexec": "mpirun"}
_FILL_NODES = ("torchrun", "deepspeed", "accelerate", "msrun")
_USUAL_NODE_GPUS = 8
"""A job that asks for no more GPUs than this, and for no nodes, is taken to get one node."""
_MASKS = ("CUDA", "HIP", "ROCR", "ASCEND_RT")


class Wrapper(NamedTuple):
    """A program that starts another, such as srun or torchrun, with its own options."""

    name: str
    settings: tuple[Setting, ...] = ()
    file: Path | None = None
    line: int = 0
    words: tuple[Word, ...] = ()
    """Its whole command line, from its own name on."""

    def get(self, *names: str) -> Setting | None:
        """Return the last of some options. Dashes and underscores in a name count alike."""
        wanted = {_spelling(name) for name in names}
        return next((s for s in reversed(self.settings) if _spelling(s.name) in wanted), None)


def _spelling(name: str) -> str:
    return name[:2] + name[2:].replace("-", "_")


class Environment(Mapping[str, Setting]):
    """A command's environment variables as settings, with secrets masked."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self.raw = values

    def __getitem__(self, name: str) -> Setting:
        return setting_of(name, [Word(self.raw[name])])._replace(variable=name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)


class Context(NamedTuple):
    """What surrounded a command when the script reached it."""

    file: Path | None
    line: int
    folder: Path
    env: Environment
    wrappers: tuple[Wrapper, ...]
    condition: Unknown | None
    files: Mapping[str, Value]
    """What the script had written by then, by the identity of the path."""
    folder_value: Value


class ProgramStart:
    """One start of a program, with Python and the wrappers around it taken off."""

    def __init__(
        self, words: Sequence[Word], context: Context, allocation: Wrapper | None, kind: str = ""
    ) -> None:
        self._words = words
        self.kind = kind
        """For Python, what it runs: `file`, `-m` or `-c`. Otherwise empty."""
        self.context = context
        self.file, self.line, self.folder = context.file, context.line, context.folder
        self.env, self.wrappers, self.condition = context.env, context.wrappers, context.condition
        self._allocation = allocation

    def __repr__(self) -> str:
        return f"ProgramStart({self.program!r}, line {self.line})"

    @cached_property
    def words(self) -> tuple[Word, ...]:
        """The program and its arguments."""
        return concealed_words(self._words)

    @property
    def program(self) -> str:
        return concealed_words(self._words[:1])[0].text

    @property
    def arguments(self) -> tuple[Word, ...]:
        return self.words[1:]

    @cached_property
    def _parsed(self) -> Arguments:
        return parse_arguments(self._words[1:])

    @property
    def settings(self) -> list[Setting]:
        return self._parsed.settings

    @property
    def positional(self) -> list[Word]:
        return self._parsed.positional

    @property
    def opaque(self) -> list[Unknown]:
        return self._parsed.opaque

    def get(self, *names: str) -> Setting | None:
        """Return the last setting that has one of the names, since a later one overrides."""
        return last_of(self.settings, names)

    @property
    def _launchers(self) -> list[Wrapper]:
        """The wrappers from the innermost out, and then the script's allocation."""
        return [*reversed(self.wrappers), *filter(None, [self._allocation])]

    def _asked(self, options: Mapping[str, tuple[str, ...]]) -> Setting | None:
        for wrapper in self._launchers:
            names = options.get(_FAMILY.get(wrapper.name, wrapper.name), ())
            setting = wrapper.get(*names)
            if names and wrapper.name in _FILL_NODES:
                setting = setting or wrapper.get("")  # Options that are unknown may hold it.
            if setting and (setting.key != "map-by" or "ppr:" in setting.text):
                return setting
            if options is not _NODES and wrapper.name in _FILL_NODES:
                break  # The wrappers around it count its copies, not the program's.
        return None

    @property
    def _included(self) -> Setting | None:
        """DeepSpeed's list of hosts and their GPUs, such as `a:0,1@b:0,1`."""
        launchers = (each for each in self.wrappers if each.name == "deepspeed")
        return next((each.get("--include", "-i") for each in launchers), None)

    @property
    def nodes(self) -> Setting | None:
        torchrun = next((each for each in self.wrappers if each.name == "torchrun"), None)
        if (included := self._included) and "@" in included.text:
            return _length(included, included.text.replace(",", "").replace("@", ","))
        asked = self._asked(_NODES)
        if torchrun and not torchrun.get(*_NODES["torchrun"], ""):
            if "PET_NNODES" in self.env:
                return count_of(self.env["PET_NNODES"])
            if asked:  # Whatever the allocation, each copy of torchrun then works alone.
                return Setting("--nnodes", 1, torchrun.file, torchrun.line)
        if asked:
            return count_of(asked)
        total, each = self._asked(_IN_ALL), self._asked(_PER_NODE)
        if total and each:
            total, each = count_of(total), count_of(each)
            if total.unknown or each.unknown:
                return total if total.unknown else each
            return total._replace(value=-(-total.value // max(each.value, 1)), words=())
        return None

    @property
    def processes_per_node(self) -> Setting | None:
        if (included := self._included) and (included.unknown or ":" in included.text):
            return _length(included, included.text.split("@")[0].rpartition(":")[2])
        asked = self._asked(_PER_NODE)
        if asked is None and any(wrapper.name == "torchrun" for wrapper in self.wrappers):
            asked = self.env.get("PET_NPROC_PER_NODE")
        if asked and asked.value in ("gpu", "auto", "-1"):
            cause = f"{asked.name} {asked.value} takes every GPU of the node"
            unknown = Unknown(cause, asked.file, asked.line)
            return self.gpus_per_node or asked._replace(value=None, unknown=unknown)
        return asked and count_of(asked)

    @property
    def processes(self) -> Setting | None:
        """The number of the program's processes on all nodes."""
        if asked := self._asked(_IN_ALL):
            return count_of(asked)
        nodes, each = self.nodes, self.processes_per_node
        if each is None or each.unknown:
            return each
        if nodes is None:
            return each if any(wrapper.name == "torchrun" for wrapper in self.wrappers) else None
        return nodes if nodes.unknown else each._replace(value=each.value * nodes.value, words=())

    @property
    def gpus_per_node(self) -> Setting | None:
        """The GPUs that the script's own device mask, or else the scheduler, gives each node."""
        for wrapper in self.wrappers:
            if (listed := wrapper.get("--gpu_ids")) and listed.text != "all":
                return _length(listed, listed.text)
        for vendor in _MASKS:
            mask = self.env.get(f"{vendor}_VISIBLE_DEVICES")
            if mask and mask.line and mask.value:
                return _length(mask, mask.value)
        return next(filter(None, map(gpus_per_node_of, self._launchers)), None)


def gpus_per_node_of(wrapper: Wrapper) -> Setting | None:
    """Return the GPUs on each node that a scheduler's options ask for."""
    if _FAMILY.get(wrapper.name) != "slurm":
        return None
    if direct := wrapper.get("--gpus-per-node"):
        return count_of(direct)
    gres = wrapper.get("--gres")
    if gres and (found := re.search(r"\b(?:gpu|npu|dcu)\b[^,]*", gres.text)):
        count = found[0].rpartition(":")[2]
        return gres if gres.unknown else gres._replace(value=int(count) if count.isdigit() else 1)
    nodes, per_task = wrapper.get("--nodes"), wrapper.get("--gpus-per-task")
    tasks, total = wrapper.get("--ntasks-per-node", "--tasks-per-node"), wrapper.get("--gpus")
    if per_task and not tasks and not wrapper.get("--ntasks"):
        return count_of(per_task)
    if per_task and tasks and (a := count_of(per_task).value) and (b := count_of(tasks).value):
        return per_task._replace(value=a * b, words=())
    if per_task and (all_tasks := wrapper.get("--ntasks")):
        a, b = count_of(per_task).value, count_of(all_tasks).value
        total = per_task._replace(value=str(a * b)) if a and b else None
    if total and not nodes and wrapper.name == "sbatch":
        counted = count_of(total)
        return counted if counted.value and counted.value <= _USUAL_NODE_GPUS else None
    if total and nodes and (a := count_of(total).value) and (b := count_of(nodes).value):
        return total._replace(value=a // b, words=())
    return None


def count_of(setting: Setting) -> Setting:
    """Return a setting with its value as a number. `h100:8`, `1:4` and `2-4` give the last."""
    if setting.unknown:
        return setting
    text = str(setting.value)
    found = re.fullmatch(r"ppr:(\d{1,9}):node.*|(?:[\w.-]+:|\d+-)?(\d{1,9})", text)
    if found:
        return setting._replace(value=int(found[1] or found[2]))
    cause = f"{setting.name} is {text!r}, which is not a count"
    return setting._replace(value=None, unknown=Unknown(cause, setting.file, setting.line))


def _length(setting: Setting, devices: str) -> Setting:
    count = len([device for device in devices.split(",") if device.strip()])
    return setting if setting.unknown else setting._replace(value=count)

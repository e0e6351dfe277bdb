"""`#SBATCH` and `#PBS` lines, and the variables that a scheduler derives from them."""

import re

from meshwright.readers.commands import Wrapper, count_of, gpus_per_node_of
from meshwright.readers.settings import Setting, setting_of
from meshwright.readers.values import (
    Piece,
    Source,
    Span,
    Unknown,
    Value,
    Word,
    literal,
    text_of,
    unknown_value,
)

MAX_HOSTS = 8192
SHORT_OPTIONS = {
    **{"-N": "--nodes", "-n": "--ntasks", "-G": "--gpus", "-p": "--partition"},
    **{"-C": "--constraint", "-c": "--cpus-per-task", "-J": "--job-name", "-t": "--time"},
    **{"-A": "--account", "-o": "--output", "-e": "--error", "-w": "--nodelist", "-a": "--array"},
    **{"-q": "--qos", "-x": "--exclude", "-d": "--dependency", "-D": "--chdir", "-W": "--wait"},
}
NODE_FILE = "/var/spool/pbs/nodefile"
_DIRECTIVE = re.compile(r"^#(SBATCH|PBS)[ \t]+(.*)", re.MULTILINE)
_FIRST_COMMAND = re.compile(r"^[^\S\n]*[^#\s]", re.MULTILINE)
_OPTION = re.compile(r"""(--[\w-]+|-\w)(?:=|[ \t]*)("[^"]*"|'[^']*'|(?![-#])\S*)?|(#.*)""")
_PBS_RESOURCE = re.compile(r"(\w+)=([^:,+\s]+)")
_PBS_NAMES = {
    **{"select": "--nodes", "nodes": "--nodes", "ngpus": "--gpus-per-node"},
    **{"gpus": "--gpus-per-node", "mpiprocs": "--ntasks-per-node"},
    **{"gpu_type": "--constraint", "gpu_model": "--constraint", "system": "--constraint"},
}
_PBS_OPTIONS = {"-q": "--partition", "-N": "--job-name", "-A": "--account"}
_ECHOED = ("cpus-per-task", "gpus-per-node", "gpus-per-task", "gpus", "ntasks-per-node", "job-name")


def allocation_of(source: Source) -> tuple[Wrapper, str] | None:
    """Return a script's directives under Slurm's long names, and `SBATCH` or `PBS`."""
    command = _FIRST_COMMAND.search(source.text)  # Schedulers read no further.
    settings: list[Setting] = []
    kind = ""

    def add(name: str, start: int, end: int) -> None:
        value = (Piece(source.text[start:end], Span(source, start, end)),)
        setting = setting_of(name, [Word(value)] if start < end else [])
        settings.append(setting._replace(file=source.path, line=source.line_of(start)))

    for line in _DIRECTIVE.finditer(
        source.text, 0, command.start() if command else len(source.text)
    ):
        kind = kind or line[1]
        for option in _OPTION.finditer(source.text, *line.span(2)):
            if option[3] or line[1] != kind:
                break
            start, end = option.span(2) if option[2] else (option.end(), option.end())
            if source.text[start:end].startswith(("'", '"')):
                start, end = start + 1, end - 1
            long_names = SHORT_OPTIONS if kind == "SBATCH" else _PBS_OPTIONS
            add(long_names.get(option[1], option[1]), start, end)
            if kind == "PBS" and option[1] == "-l":
                for resource in _PBS_RESOURCE.finditer(source.text, start, end):
                    add(_PBS_NAMES.get(resource[1], f"--{resource[1]}"), *resource.span(2))
    if not settings:
        return None
    return Wrapper("sbatch", tuple(settings), source.path, settings[0].line), kind


def hosts(count: int, cause: Unknown, repeats: int = 1) -> Value:
    """Return a line for each of some hosts or devices, whose names are unknown."""
    if count * repeats > MAX_HOSTS:
        return unknown_value(cause)
    names = (cause._replace(one_word=True, options=(f"host{n}",)) for n in range(count))
    return tuple(p for name in names for p in (*unknown_value(name), Piece("\n")) * repeats)


def _number(setting: Setting | None) -> Value | None:
    """Return a count as a variable's value, still tied to the place that defines it."""
    if setting is None:
        return None
    if setting.unknown:
        return unknown_value(setting.unknown.derived(one_word=True))
    written, text = setting.words[0].value if setting.words else (), str(setting.value)
    return written if text_of(written) == text else literal(text)


def slurm_variables(
    options: Wrapper, nodes: int | None, gpus_per_node: int | None, *, is_step: bool = False
) -> dict[str, Value]:
    """Return what Slurm sets for the first task of a job, or of a step that `srun` starts."""

    def count(*names: str) -> Setting | None:
        setting = options.get(*names)
        return setting and count_of(setting)

    def unknown(name: str, known: int | None = None) -> Value:
        cause = f"${name} is set by Slurm when the job starts"
        why = Unknown(cause, options.file, options.line, name, one_word=True)
        return literal(str(known)) if known else unknown_value(why)

    size, tasks = count("--nodes"), count("--ntasks")
    each = count("--ntasks-per-node", "--tasks-per-node")
    if size is None and tasks and each and tasks.value and each.value:
        size = tasks._replace(value=-(-tasks.value // each.value))
    if tasks is None and each and each.value and (size.value if size else nodes):
        tasks = each._replace(value=each.value * (size.value if size else nodes))
    found = {
        "SLURM_NNODES": _number(size),
        "SLURM_NTASKS": _number(tasks),
        "SLURM_GPUS_ON_NODE": _number(gpus_per_node_of(options)),
    }
    if size and size.value and tasks and tasks.value and tasks.value % size.value == 0:
        repeats = f"(x{size.value})" if size.value > 1 else ""
        found["SLURM_TASKS_PER_NODE"] = literal(f"{tasks.value // size.value}{repeats}")
    for name in _ECHOED:
        if (setting := options.get(f"--{name}")) and setting.words:
            found[f"SLURM_{name.upper().replace('-', '_')}"] = setting.words[0].value
    variables = {name: value for name, value in found.items() if value}
    if not is_step:
        variables.setdefault("SLURM_NNODES", unknown("SLURM_NNODES", nodes))
        gpus = unknown("SLURM_GPUS_ON_NODE", gpus_per_node)
        variables.setdefault("SLURM_GPUS_ON_NODE", gpus)
        variables["SLURM_JOB_NUM_NODES"] = variables["SLURM_NNODES"]
        names = ["JOB_ID", "JOBID", "JOB_NODELIST", "NODELIST", "JOB_NAME", "CPUS_ON_NODE"]
        for name in names + (["ARRAY_TASK_ID", "ARRAY_JOB_ID"] if options.get("--array") else []):
            variables.setdefault(f"SLURM_{name}", unknown(f"SLURM_{name}"))
        variables["SLURMD_NODENAME"] = unknown("SLURMD_NODENAME")
    if "SLURM_NTASKS" in variables:
        variables["SLURM_NPROCS"] = variables["SLURM_NTASKS"]
    return variables | {f"SLURM_{name}": literal("0") for name in ("PROCID", "NODEID", "LOCALID")}


def pbs_node_file(options: Wrapper, nodes: int | None) -> Value:
    """Return the lines of $PBS_NODEFILE."""
    size, each = options.get("--nodes"), options.get("--ntasks-per-node", "--ppn")
    count = count_of(size).value if size else nodes
    cause = Unknown("PBS chooses the nodes", options.file, options.line)
    return (
        hosts(count, cause, (each and count_of(each).value) or 1) if count else unknown_value(cause)
    )

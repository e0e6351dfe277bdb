"""Programs that start another program, and where their own options end."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.readers.bash.schedulers import SHORT_OPTIONS
from meshwright.readers.settings import Setting, parse_arguments, setting_of
from meshwright.readers.values import Unknown, Word, any_words, text_of, vanishes

PYTHON = re.compile(r"python[0-9.]*")
SHELL = re.compile(r"(ba|da|z|k)?sh")


class _Form(NamedTuple):
    """How a wrapper is called. An option that it does not list takes a value unless a program
    follows."""

    switches: str = ""
    valued: str = ""
    operands: int = 0
    """How many words, such as an image, stand between its options and the program."""
    starts: str = "program"
    """`program`, `python` for a Python file, `module`, or `text` for a line of shell."""


_TORCHRUN = _Form(
    "-m --module --no-python --standalone --use-env --run-path --virtual-local-rank",
    starts="python",
)
_SLURM = _Form(
    "-l --label -u --unbuffered --exclusive --overlap --exact --pty -K --kill-on-bad-exit -v "
    "--verbose -Q --quiet -E --preserve-env --container-writable --container-remap-root "
    "--no-container-mount-home --container-mount-home --no-container-remap-root --parsable -O "
    "--no-container-entrypoint --requeue --no-requeue -k --no-kill --whole --overcommit",
    "-J --job-name --task-prolog --task-epilog --prolog --epilog --container-name --wrap",
)
_MPIRUN = _Form(
    "--allow-run-as-root --oversubscribe --tag-output -tag-output --report-bindings -l -v -q "
    "--display-map --use-hwthread-cpus -genvall --envall -envall --timestamp-output"
)
_DOCKER = _Form(
    "--rm -i -t -it -ti -d -dit -itd --detach --interactive --tty --privileged --init --read-only",
    "--name --entrypoint -w --workdir",
    1,
)
_APPTAINER = _Form(
    "--nv --nvccli --rocm -e --cleanenv -c --contain -C --containall --no-home -w --writable "
    "--writable-tmpfs -f --fakeroot -u --userns --compat --no-eval",
    operands=1,
)
_RUNNER = _Form(
    "--no-capture-output --live-stream --frozen --locked --no-sync --isolated --active "
    "--all-extras --no-project --no-dev --offline -q --quiet -m --module",
    "-n --name -p --prefix --python --with --extra --group -e --environment --package",
)
_FORMS = {
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _TORCHRUN),
    **dict.fromkeys(("srun", "sbatch", "salloc"), _SLURM),
    **dict.fromkeys(("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "horovodrun"), _MPIRUN),
    **dict.fromkeys(("docker run", "docker exec", "podman run", "nvidia-docker run"), _DOCKER),
    **{f"{a} {b}": _APPTAINER for a in ("apptainer", "singularity") for b in ("exec", "run")},
    **{
        f"{a} run": _RUNNER
        for a in ["uv", "conda", "mamba", "micromamba", "poetry", "pixi", "pdm", "pipenv"]
    },
    **dict.fromkeys(("nohup", "setsid", "stdbuf", "nice", "ionice"), _Form("-f -w")),
    **dict.fromkeys(("nsys profile", "nsys launch", "ncu", "rocprof", "jsrun", "aprun"), _Form()),
    **dict.fromkeys(
        ("accelerate launch", "accelerate-launch", "accelerate.commands.launch"),
        _Form(
            "-m --module --no-python --multi-gpu --cpu --tpu --use-deepspeed --use-fsdp "
            "--use-megatron-lm --same-network --debug -q --quiet --use-parallelism-config",
            starts="python",
        ),
    ),
    **dict.fromkeys(
        ("deepspeed", "deepspeed.launcher.runner"),
        _Form(
            "--module --no-python --no-local-rank --no-ssh --no-ssh-check --force-multi "
            "--save-pid --elastic-training --bind-cores-to-rank",
            starts="python",
        ),
    ),
    "ft_launcher": _TORCHRUN,
    "coverage run": _Form("-a --append -m -p --branch", starts="python"),
    "msrun": _Form(starts="python"),
    "ray job submit": _Form("--no-wait -v --verbose"),
    "enroot start": _Form("-r --root -w --rw", operands=1),
    "shifter": _Form(),
    "env": _Form("-i -", "-u -C"),
    "sudo": _Form("-E -H -i -n"),
    "time": _Form("-v -p"),
    "numactl": _Form("-l --localalloc"),
    "taskset": _Form("-c -a --cpu-list", operands=1),
    "timeout": _Form("--preserve-status --foreground -v", operands=1),
    "xargs": _Form("-r -0 -t"),
    "ssh": _Form("-n -f -t -tt -T -q -A -v -x", operands=1, starts="text"),
    "pdsh": _Form("-S -N", starts="text"),
}
_NAMES = {
    **dict.fromkeys(("torch.distributed.run", "torch.distributed.launch"), "torchrun"),
    "ft_launcher": "torchrun",
    **dict.fromkeys(("mpiexec.hydra", "orterun", "horovodrun"), "mpirun"),
    **dict.fromkeys(("accelerate-launch", "accelerate.commands.launch"), "accelerate"),
    **{"deepspeed.launcher.runner": "deepspeed", "ray job submit": "ray job submit"},
    **dict.fromkeys(("podman run", "nvidia-docker run"), "docker"),
}
_FIRST_WORDS = {name.split()[0] for name in _FORMS}
_TWO_VALUES = ("-mca", "--mca", "-gmca", "--gmca", "--prtemca", "-genv", "-env")
_VARIABLE = re.compile(r"[A-Za-z_]\w*=")


class Unwrapped(NamedTuple):
    name: str
    settings: list[Setting]
    rest: list[Word]
    """The program that it starts, and that program's arguments."""
    starts: str
    variables: list[Word]
    """What it passes to the program, as `NAME=value` or `NAME`."""


def program_name(word: Word) -> str:
    return text_of(word.value).rpartition("/")[2]


def alternatives_of(word: Word) -> Unknown | None:
    """Return the unknown that a word is, if it is one of a few known texts."""
    unknown = word.unknown
    return unknown if unknown and unknown.options and len(text_of(word.value)) == 1 else None


def _is_program(word: Word) -> bool:
    choice = alternatives_of(word)
    texts = [text.partition(" ")[0] for text in choice.options] if choice else [program_name(word)]
    return any(_is_program_name(text.rpartition("/")[2]) for text in texts)


def _is_program_name(name: str) -> bool:
    is_script = name.endswith((".py", ".sh")) or name == "llamafactory-cli"
    return bool(
        is_script or name in _FIRST_WORDS or PYTHON.fullmatch(name) or SHELL.fullmatch(name)
    )


def hands_over(words: Sequence[Word]) -> bool:
    """Return whether a program's arguments are themselves a command that starts Python."""
    names = [program_name(word) for word in words[:64]]
    if len(names) < 3 or names[0].endswith(".py"):
        return False
    starts = PYTHON.fullmatch(names[1]) or names[1] in ("torchrun", "deepspeed", "accelerate")
    return bool(starts) and any(name.endswith(".py") or name == "-m" for name in names[2:])


def unwrap(words: Sequence[Word]) -> Unwrapped | None:
    """Split a wrapper's command line, or return None if the program is no wrapper."""
    name = program_name(words[0])
    if name not in _FIRST_WORDS:
        return None
    length = 1
    while name not in _FORMS:
        if length >= min(len(words), 3):
            return None
        name, length = f"{name} {text_of(words[length].value)}", length + 1
    form, rest = _FORMS[name], list(reversed(words[length:]))
    result = Unwrapped(_NAMES.get(name, name.split()[0]), [], [], form.starts, [])
    operands = form.operands
    while rest:
        word, text = rest[-1], text_of(rest[-1].value)
        if text == "--":
            rest.pop()
            if not operands:
                break
        elif text.startswith("-"):
            _take_option(rest, form, result)
        elif name in ("env", "sudo") and _VARIABLE.match(text):
            result.variables.append(rest.pop())
        elif vanishes(word.value) and not (operands and rest[1:] and _is_program(rest[-2])):
            rest.pop()
        elif operands:
            rest.pop()
            operands -= 1
            if not operands and name != "ssh":
                break
        elif word.unknown and not _is_program(word) and _program_follows(rest):
            result.settings.extend(_hidden_options(rest.pop()))
        else:
            break
    result.rest.extend(reversed(rest))
    given = {setting.name for setting in result.settings} & {*form.switches.split()}
    return result._replace(starts="module") if given & {"-m", "--module"} else result


def _hidden_options(word: Word) -> list[Setting]:
    """Return the options that an unknown word may hold. A nameless one stands for any."""
    unknown = any_words(word.value)
    if unknown and not unknown.options:
        return [setting_of("", [word])]
    return parse_arguments([word]).settings


def _program_follows(rest: list[Word]) -> bool:
    """Return whether the next word, which is unknown, is one of the wrapper's and no program."""
    return any(map(_is_program, rest[-65:-1]))


def _take_option(rest: list[Word], form: _Form, result: Unwrapped) -> None:
    label = rest.pop()
    name, equals, _ = text_of(label.value).partition("=")
    spelled = name.replace("_", "-")
    values = [label.after(len(name) + 1)] if equals else []
    if name[1:2] != "-" and (form is _SLURM or re.fullmatch(r"-np?\d+", name)):
        short = name[:3] if name.startswith("-np") else name[:2]
        if name != short:  # As in `-N2`.
            name, values = short, [label.after(len(short))]
    if not values and spelled not in form.switches.split():
        for _count in range(2 if name in _TWO_VALUES else 1):
            following = text_of(rest[-1].value) if rest else "--"
            is_option = following.startswith("-") and not following[1:2].isdigit()
            is_valued = name in _TWO_VALUES or spelled in form.valued.split()
            if form.starts == "python":  # In `--launcher pdsh`, a program's name is a value.
                is_valued = not following.endswith((".py", ".sh"))
            if not is_option and (is_valued or not _is_program(rest[-1])):
                values.append(rest.pop())
    if name in ("-e", "--env", "-x") and form in (_DOCKER, _APPTAINER, _MPIRUN):
        result.variables.extend(values)
    if name == "--export" and values:
        named = re.finditer(r"\w+=[^,]*", text_of(values[0].value))
        result.variables.extend(values[0].before(x.end()).after(x.start()) for x in named)
    label = label.before(len(name) + 1) if equals else label
    name = SHORT_OPTIONS.get(name, name) if form is _SLURM else name
    result.settings.append(setting_of(name, values, label))

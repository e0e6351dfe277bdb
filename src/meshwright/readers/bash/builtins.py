"""Bash's builtin commands."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from meshwright.readers.bash import printing
from meshwright.readers.bash.branching import Jump
from meshwright.readers.bash.conditions import bracket_test
from meshwright.readers.bash.expansion import quoting
from meshwright.readers.bash.state import ShellVariable, Status
from meshwright.readers.values import (
    Unknown,
    Value,
    Word,
    any_words,
    joined,
    literal,
    may_split,
    part,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

if TYPE_CHECKING:
    from meshwright.readers.bash.interpreter import Shell

_SETS_UP_TOOLS = re.compile("conda|mamba|pyenv|spack|modulecmd|ssh-agent|direnv|brew")


class BuiltinCall(NamedTuple):
    shell: "Shell"
    name: str
    words: list[Word]
    last_status: Status

    @property
    def values(self) -> list[Value]:
        return [word.value for word in self.words if not vanishes(word.value)]

    @property
    def texts(self) -> list[str]:
        return [text_of(value) for value in self.values]


def _echo(call: BuiltinCall) -> None:
    call.shell.print(printing.echo([word.value for word in call.words]))


def _printf(call: BuiltinCall) -> None:
    shell, stores = call.shell, call.texts[:1] == ["-v"] and len(call.texts) > 2
    output = printing.printf(call.values[2:] if stores else call.values)
    if output is None:
        output = unknown_value(shell.unknown("this format of `printf` is not read"))
    if stores:
        name, index = shell.reference(call.texts[1])
        shell.assign(name, shell.computed_here(output), index)
    else:
        shell.print(output)


def _test(call: BuiltinCall) -> None:
    values = [word.value for word in call.words]
    if call.name == "[" and (not values or text_of(values.pop()) != "]"):
        call.shell.state.status = 2
    else:
        call.shell.state.status = bracket_test(call.shell, values)


def _jump(call: BuiltinCall) -> None:
    shell, status = call.shell, call.last_status
    number = shell.evaluate(call.values[0]) if call.values else None
    if call.name in ("break", "continue"):
        if shell.loops:
            levels = number if isinstance(number, int) and number > 0 else 1
            raise Jump(call.name, min(levels, shell.loops))
        return
    if number is not None:
        status = number if isinstance(number, Unknown) else number % 256
    shell.state.status = status
    fails = call.name == "exit" and isinstance(status, int) and status != 0
    failure = shell.unknown(f"the script exits here with status {status}") if fails else None
    raise Jump(call.name, failure=failure)


def _set(call: BuiltinCall) -> None:
    state, values = call.shell.state, call.values
    while values and text_of(values[0])[:1] in ("-", "+"):
        option, values = text_of(values[0]), values[1:]
        if option == "--":
            state.arguments = ()
            break
        name = ""
        if "o" in option and values:
            name, values = text_of(values[0]), values[1:]
        if "a" in option or name == "allexport":
            state.options = "a" if option[0] == "-" else ""
    if values:
        state.arguments = tuple(values)


def _shift(call: BuiltinCall) -> None:
    state = call.shell.state
    count = call.shell.evaluate(call.values[0]) if call.values else 1
    unknown = count if isinstance(count, Unknown) else None
    if isinstance(count, int):
        unknown = next(filter(None, map(may_split, state.arguments[: max(count, 0)])), None)
        if not unknown and 0 <= count <= len(state.arguments):
            state.arguments = state.arguments[count:]
        elif not unknown:
            state.status = 1
    if unknown:
        state.arguments = (unknown_value(unknown.derived()),)


def _unset(call: BuiltinCall) -> None:
    state = call.shell.state
    for text in call.texts:
        name, index = call.shell.reference(text)
        old = state.variables.get(name)
        if "-f" in call.texts:
            state.functions = {key: body for key, body in state.functions.items() if key != name}
        elif (
            old
            and name != text
            and (isinstance(index, Unknown) or any(map(may_split, old.elements())))
        ):
            call.shell.assign(name, (), index)
        elif old and name != text:
            items = {key: value for key, value in old.items.items() if key != index}
            state.variables[name] = ShellVariable(items, old.attributes)
        else:
            state.variables.pop(name, None)


def _let(call: BuiltinCall) -> None:
    for value in call.values:
        number = call.shell.evaluate(value)
        call.shell.state.status = number if isinstance(number, Unknown) else int(number == 0)


def _cd(call: BuiltinCall) -> None:
    state = call.shell.state
    targets = [v for v in call.values if text_of(v) not in ("--", "-P", "-L")]
    old = state.folder
    if call.name == "popd":
        state.folder = (state.folder_stack or (old,))[-1]
        state.folder_stack = state.folder_stack[:-1]
    elif targets and text_of(targets[0]) == "-":
        state.folder = state.variables.get("OLDPWD", ShellVariable({})).items.get(0, old)
    elif targets:
        state.folder = call.shell.written.full_path(targets[0])
    if call.name == "pushd":
        state.folder_stack += (old,)
    call.shell.assign("OLDPWD", old)
    state.variables.pop("PWD", None)


def _eval(call: BuiltinCall) -> None:
    shell, text = call.shell, joined(word.value for word in call.words)
    if (unknown := any_words(quoting(text, False))) and not unknown.options:
        if not _SETS_UP_TOOLS.search(unknown.cause):
            gap = shell.unknown(f"`eval` runs {unknown.cause}")
            shell.gaps.append(gap)
            shell.missing_source = gap
        return
    with shell.with_arguments(None):
        shell.run_text(text)


def _source(call: BuiltinCall) -> None:
    words = [word for word in call.words if not vanishes(word.value)]
    if words:
        call.shell.programs.source(words[0], words[1:] or None)


def _exec(call: BuiltinCall) -> None:
    if call.values:
        call.shell.call(call.words, functions=False)
        raise Jump("exit")


def _command(call: BuiltinCall) -> None:
    """`command`, `builtin`, and the ways to ask where a program is."""
    shell = call.shell
    if call.name in ("which", "type", "hash") or call.texts[:1] in (["-v"], ["-V"]):
        status = shell.unknown("whether a program is installed where the job runs")
        # The job is taken to run on a machine with GPUs.
        is_there = bool({*call.texts[-1:]} & {"nvidia-smi", *shell.state.functions})
        # Where the caller gives the GPUs of a node, the script can ask for them.
        counts_gpus = call.texts[-1:] == ["nvidia-smi"] and shell.programs.gpus_per_node
        path = unknown_value(status._replace(options=tuple(call.texts[-1:])))
        shell.print(
            printing.echo(call.values[-1:] if is_there else [path]),
            0 if is_there or counts_gpus else status,
        )
    elif call.values:
        with shell.with_arguments(None):
            shell.call(call.words, functions=False)


def _options(call: BuiltinCall, valued: str) -> tuple[dict[str, str], list[str]]:
    options, texts = {}, call.texts
    while texts and texts[0].startswith("-"):
        letters, texts = texts[0][1:], texts[1:]
        for index, letter in enumerate(letters):
            options[letter] = letters[index + 1 :] if letter in valued else ""
            if letter in valued:
                if not options[letter] and texts:
                    options[letter], texts = texts[0], texts[1:]
                break
    return options, texts


def _read(call: BuiltinCall) -> None:
    shell, (options, names) = call.shell, _options(call, "adnNptu")
    given = shell.state.input if not {*"nNu"} & {*options} else None
    text, names = text_of(given or ()), names or ["REPLY"]
    end = text.find(options.get("d", "\n")[:1] or "\0")
    line = part(given or (), 0, end if end >= 0 else None)
    unknown = unknown_in(line)
    is_open = unknown and not (unknown.one_word or unknown.unset) and options.get("d") != ""
    if given is None or (is_open and any_words(quoting(line, False))):
        unknown = (unknown or shell.unknown("`read` takes its input at run time")).derived()
        for name in names:
            shell.assign(name, unknown_value(unknown))
        if "a" in options:
            shell.assign_array(options["a"], {0: unknown_value(unknown)})
        shell.state.status = unknown
        return
    shell.state.input = part(given, end + 1) if end >= 0 else ()
    shell.state.status = 0 if end >= 0 else 1
    if "r" not in options:
        line = _without_escapes(line)
    if "a" in options:
        shell.assign_array(options["a"], dict(enumerate(shell.expander.split(line))))
        return
    for name, value in zip(names, shell.expander.split_into(line, len(names)), strict=True):
        shell.assign(name, value)


def _without_escapes(line: Value) -> Value:
    for escape in reversed([*re.finditer(r"\\(\n)|\\.", text_of(line))]):
        end = escape.end() if escape[1] else escape.start() + 1
        line = part(line, 0, escape.start()) + part(line, end)
    return line


def _mapfile(call: BuiltinCall) -> None:
    shell, (options, names) = call.shell, _options(call, "dnOsuCc")
    given = shell.state.input if set(options) <= {"t"} else None
    if given is None:
        given = unknown_value(shell.unknown(f"`{call.name}` takes its input at run time"))
    lines = [line + (() if options else printing.NEWLINE) for line in printing.lines_of(given)]
    shell.assign_array((names or ["MAPFILE"])[0], dict(enumerate(lines)))


def _getopts(call: BuiltinCall) -> None:
    shell = call.shell
    if len(call.texts) < 2:
        return
    letters, name = call.texts[:2]
    arguments = call.values[2:] or shell.state.arguments
    position = shell.evaluate(
        shell.state.variables.get("OPTIND", ShellVariable({})).items.get(0, ())
    )
    index = max(position, 1) - 1 if isinstance(position, int) else 0
    current = arguments[index] if index < len(arguments) else ()
    text = text_of(current)
    is_cluster = len(text) > 2 and text[0] == "-" and f"{text[1]}:" not in letters
    unknown = position if isinstance(position, Unknown) else any_words(current)
    if unknown or is_cluster:
        unknown = unknown or shell.unknown("`getopts` is given several options in one word")
        for each in (name, "OPTARG", "OPTIND"):
            shell.assign(each, unknown_value(unknown.derived(one_word=True)))
        shell.state.status = unknown
        return
    is_option = len(text) > 1 and text[0] == "-" and text != "--"
    index += is_option or text == "--"
    if is_option and f"{text[1]}:" in letters:
        following = arguments[index] if index < len(arguments) else ()
        shell.assign("OPTARG", part(current, 2) or following)
        index += len(text) == 2
    shell.assign(name, literal(text[1] if is_option and text[1] in letters else "?"))
    shell.assign("OPTIND", literal(str(index + 1)))
    shell.state.status = 0 if is_option else 1


_NO_EFFECT = ": true trap ulimit umask wait shopt alias unalias disown kill jobs sleep module"
BUILTINS: dict[str, Callable[[BuiltinCall], None]] = {
    **dict.fromkeys(_NO_EFFECT.split(), lambda call: None),
    **dict.fromkeys(("exit", "return", "break", "continue"), _jump),
    **dict.fromkeys(("cd", "pushd", "popd"), _cd),
    **dict.fromkeys(("command", "builtin", "which", "type", "hash"), _command),
    **dict.fromkeys(("mapfile", "readarray"), _mapfile),
    **dict.fromkeys(("source", "."), _source),
    **dict.fromkeys(("test", "["), _test),
    "false": lambda call: call.shell.print((), 1),
    "pwd": lambda call: call.shell.print(call.shell.state.folder + printing.NEWLINE),
    "echo": _echo,
    "printf": _printf,
    "set": _set,
    "shift": _shift,
    "unset": _unset,
    "let": _let,
    "eval": _eval,
    "exec": _exec,
    "read": _read,
    "getopts": _getopts,
}

"""Following a command through its wrappers and scripts, down to the program that it starts."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from meshwright.base.errors import InputError
from meshwright.readers.bash import printing, schedulers
from meshwright.readers.bash.state import ShellVariable, State
from meshwright.readers.bash.wrappers import (
    PYTHON,
    SHELL,
    Unwrapped,
    alternatives_of,
    hands_over,
    program_name,
    unwrap,
)
from meshwright.readers.bash.written_files import FILE_UTILITIES
from meshwright.readers.commands import Context, Environment, ProgramStart, Wrapper
from meshwright.readers.files import SCRIPT_SUFFIXES
from meshwright.readers.secrecy import concealed_words, masked
from meshwright.readers.values import (
    UNKNOWN,
    Source,
    Unknown,
    Value,
    Word,
    any_words,
    from_marked,
    identity,
    joined,
    literal,
    part,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

if TYPE_CHECKING:
    from meshwright.readers.bash.interpreter import Shell

_SETS_UP_TOOLS = re.compile(
    r"(^|/)(\.?(ba|z)shrc|\.?(bash_)?profile|(de)?activate(\.sh)?|(conda|mamba|set_?env|setvars)\.sh)$"
    r"|^/etc/|/modules?/init/|/lmod/|\.(cargo|local/bin)/env$"
)
_FILTERS = {"dirname", "basename", "sed", "expr", "bc", "seq", "tr", "cut", "awk", "grep", "rev"}
_FILTERS |= {"xargs", "head", "tail", "wc", "sort", "uniq"}
_ONE_WORD = {"hostname", "date", "nproc", "mktemp", "whoami", "uuidgen", "wc", "expr", "bc", "id"}
_RELIABLE = {"mkdir", "rm", "touch", "chmod", "ln", "conda", "mamba", "micromamba"}
_CHORES = {"date", "hostname", "pkill", "tput", "logger", "ls", "nvidia-smi", "pip", *_RELIABLE}


class Programs:
    """Collects the commands of a script, and enters the scripts that it calls."""

    def __init__(self, shell: "Shell") -> None:
        self._shell = shell
        self.commands: list[ProgramStart] = []
        self.allocation: Wrapper | None = None
        self.nodes: int | None = None
        self.gpus_per_node: int | None = None
        """What the machine is taken to answer, if a script asks it."""
        self.muted = False
        self.follows_directives = True
        self.intercept: Callable[[list[Word]], bool] = lambda words: False
        """Sees each command line first, and returns True if it is not to be followed."""
        self._wrappers: tuple[Wrapper, ...] = ()
        self._recorded: dict[tuple[object, ...], list[Mapping[str, Value]]] = {}
        self._open: list[Source] = []

    def has_launched(self, since: int) -> bool:
        """Return whether any command after the first `since` does more than a chore."""
        return any(program_name(c.words[0]) not in _CHORES for c in self.commands[since:])

    def start(self, words: list[Word]) -> None:
        while words and (vanishes(words[0].value) or _is_unknown_prefix(words)):
            words = words[1:]
        if words and (cause := alternatives_of(words[0])):
            self._each_option(cause, cause.options, words)
            return
        if not words or self.intercept(words):
            return
        name = program_name(words[0])
        if (unwrapped := unwrap(words)) and (words[1:] or name != "xargs"):
            self._wrapped(words, unwrapped)
        elif SHELL.fullmatch(name):
            self._shell_command(words)
        elif PYTHON.fullmatch(name) or (name == UNKNOWN and "-m" in (w.text for w in words[1:3])):
            self._python(words)
        elif name in _FILTERS or name in FILE_UTILITIES:
            self._utility(name, [word.value for word in words[1:] if not vanishes(word.value)])
        elif name == "qsub" and words[1:]:
            self._script(words[-1], [])
        elif name.endswith(SCRIPT_SUFFIXES) or self._is_shell_script(words[0]):
            self._script(words[0], words[1:])
        else:
            self._other(words)

    def _other(self, words: list[Word]) -> None:
        """Note a program that is not read. One that is handed a launcher is taken to start it."""
        name = program_name(words[0])
        if hands_over(words):
            self._wrapped(words, Unwrapped(name, [], words[1:], "program", []))
        else:
            self._record(words, "file" if name.endswith(".py") else "")

    def _each_option(self, cause: Unknown, options: Sequence[str], words: list[Word]) -> None:
        """Follow a command whose program depends on an unknown condition, once for each."""
        values = [from_marked(word, cause.derived()) for word in options[0].split()]
        whole = [*(Word(value, words[0].written) for value in values), *words[1:]]
        action = partial(self._shell.call, whole) if whole else lambda: None
        if options[1:]:
            self._shell.fork(cause, action, partial(self._each_option, cause, options[1:], words))
        else:
            action()

    def _record(self, words: Sequence[Word], kind: str = "") -> None:
        shell, state = self._shell, self._shell.state
        file, line = shell.place()
        shell.spend(len(state.variables) // 256)
        everything = [*(word for each in self._wrappers for word in each.words), *words]
        key = file, line, shell.here[1], *(identity(word.value) for word in everything)
        seen = self._recorded.setdefault(key, [])
        env = state.exported()
        if not self.muted and env not in seen[-8:]:  # A loop may start the same job again.
            seen.append(env)
            condition = shell.conditions[-1] if shell.conditions else None
            context = Context(
                *(file, line, shell.written.folder, Environment(env), self._wrappers, condition),
                *(state.files, state.folder),
            )
            self.commands.append(ProgramStart(words, context, self.allocation, kind))
        name = "python" if kind == "-c" else masked(words[0].text.rpartition("/")[2])
        if name in ("yq", "perl", "dasel"):
            shell.written.rewrite_unknown(name, words[1:])
        status = shell.unknown(f"whether `{name}` succeeds")
        answer = self._answer(name, [text_of(word.value) for word in words])
        shell.print(answer, 0 if name == "nvidia-smi" else status)
        shell.presumed = status if name in _RELIABLE else None

    def _answer(self, name: str, texts: list[str]) -> Value:
        """Return what a program prints, which is unknown unless it counts the nodes or the GPUs."""
        shell, line = self._shell, " ".join(texts)
        cause = shell.unknown(
            f"the output of `{name}`", one_word=name in _ONE_WORD and "-I" not in texts
        )
        counts_gpus = name == "python" and "device_count()" in line
        if counts_gpus or (
            name == "nvidia-smi" and re.search(r" -L|--list-gpus|query-gpu.*noheader", line)
        ):
            count = self._known_count("SLURM_GPUS_ON_NODE") or self.gpus_per_node
            if not count:
                cause = cause._replace(one_word=counts_gpus)
            elif counts_gpus or "query-gpu=count " in line:
                return literal(f"{count}\n" * (1 if counts_gpus else count))
            else:
                return schedulers.hosts(count, cause)
        elif name == "scontrol" and re.search(r"show hostnames?( \ufffd)?$", line):
            count = self._known_count("SLURM_JOB_NUM_NODES") or self.nodes
            if count:
                return schedulers.hosts(count, cause)
        elif name == "python" and (
            found := re.fullmatch(r"print\(((?:[\d +*()-]|//)+)\)", texts[0])
        ):
            from meshwright.readers.bash.utilities import output_of

            return output_of("bc", [], literal(found[1].replace("//", "/"))) or unknown_value(cause)
        return unknown_value(cause) + printing.NEWLINE

    def _known_count(self, name: str) -> int | None:
        text = text_of(self._shell.state.exported().get(name, ()))
        return int(text) if re.fullmatch("[0-9]{1,6}", text) else None

    def _utility(self, name: str, values: list[Value]) -> None:
        from meshwright.readers.bash import utilities

        shell, written = self._shell, self._shell.written
        given, texts = shell.state.input, [text_of(value) for value in values]
        in_place = name == "sed" and any(re.match("-i|--in-place", text) for text in texts)
        path = values[-1] if utilities.names_a_file(name, texts) else None
        if path is not None:
            given = written.read(path)
            values = [v for v in values[:-1] if not (in_place and text_of(v).startswith("-i"))]
        if name in FILE_UTILITIES:
            output = written.utility(name, values)
        else:
            shell.spend(len(text_of(given or ())) // 512)
            output = utilities.output_of(name, values, given)
        status: int | Unknown = 0
        if output is None:
            status = unknown_in(joined([*values, given or ()])) or shell.unknown(
                f"the output of `{name}`"
            )
            one_word = name in _ONE_WORD or (name == "head" and "".join(texts) in ("-1", "-n1"))
            status = status.derived(one_word=one_word or name in ("dirname", "basename"))
            output = unknown_value(status) + printing.NEWLINE
        elif name == "grep":
            status = int(text_of(output) in ("", "0\n") and ("-c" in texts or not text_of(output)))
            output = () if any(re.fullmatch(r"-\w*q\w*", text) for text in texts) else output
        if in_place and path:
            written.write(path, output)
        shell.print(() if in_place else output, status)

    def _python(self, words: list[Word]) -> None:
        rest, kind = words[1:], "file"
        while rest and kind == "file" and (vanishes(rest[0].value) or re.match("-.", rest[0].text)):
            option = rest.pop(0)
            if found := re.match(r"-[A-VYZabd-ln-z]*([cm])", option.text):
                kind = f"-{found[1]}"
                if found.end() < len(option.text):
                    rest.insert(0, option.after(found.end()))
            elif option.text in ("-W", "-X"):
                del rest[:1]
        if not rest:
            self._record([Word(literal("-"))], kind)
        elif kind != "-c" and (unwrapped := unwrap(rest)):
            self._wrapped(rest, unwrapped)
        else:
            self._record(rest, kind)

    def _wrapped(self, words: list[Word], unwrapped: Unwrapped) -> None:
        shell, outer = self._shell, self._wrappers
        settings = tuple(unwrapped.settings)
        wrapper = Wrapper(unwrapped.name, settings, *shell.place(), concealed_words(words))
        rest, text = unwrapped.rest, wrapper.get("--wrap") if wrapper.name == "sbatch" else None
        if not rest and not text:
            self._record(words)
            return
        state = shell.state.copy()
        if wrapper.name == "docker":  # A container starts with its image's environment.
            state.variables = {}
        for word in unwrapped.variables:
            name, equals, _ = text_of(word.value).partition("=")
            value = part(word.value, len(name) + 1) if equals else shell.state.exported().get(name)
            if value is not None:
                state.variables[name] = ShellVariable({0: value}, "x")
        if wrapper.name == "srun":
            self._export(schedulers.slurm_variables(wrapper, None, None, is_step=True), state)
        if text or unwrapped.starts == "text":
            code = joined(word.value for word in (text.words if text else rest))
            action = partial(self._child, partial(shell.run_text, code), literal("bash"), [])
        elif wrapper.name == "sbatch":
            action = partial(self._script, rest[0], rest[1:])
        elif entry := wrapper.name == "docker" and wrapper.get("--entrypoint"):
            action = partial(self.start, [*entry.words, *rest])
        elif unwrapped.starts == "module":
            action = partial(self._record, rest, "-m")
        elif unwrapped.starts == "python" and not wrapper.get("--no-python"):
            action = partial(self._record, rest, "file")
        else:
            action = partial(self.start, rest)
        self._wrappers += (wrapper,)
        try:
            shell.subshell(action, state)
        finally:
            self._wrappers = outer

    def _export(self, values: Mapping[str, Value], state: State) -> None:
        state.variables |= {name: ShellVariable({0: value}, "x") for name, value in values.items()}

    def _shell_command(self, words: list[Word]) -> None:
        shell, has_text = self._shell, False
        rest = [word for word in words[1:] if not vanishes(word.value)]
        while rest and rest[0].text.startswith(("-", "+")):
            option = rest[0].text
            has_text |= re.fullmatch("-[a-z]*c[a-z]*", option) is not None
            rest = rest[2 if re.fullmatch("[-+][a-z]*[oO][a-z]*", option) else 1 :]
        if has_text and rest:
            name = rest[1].value if rest[1:] else literal("bash")
            self._child(partial(shell.run_text, rest[0].value), name, rest[2:])
        elif rest:
            self._script(rest[0], rest[1:])
        elif shell.state.input is not None:
            self._child(partial(shell.run_text, shell.state.input), literal("bash"), [])

    def _is_shell_script(self, word: Word) -> bool:
        if "/" in word.text and not word.text.endswith(".py") and self._shell.has_file(word.value):
            with suppress(InputError):
                first = text_of(self._text_of(word)[0] or ()).partition("\n")[0]
                return "\0" not in first and bool(not first.startswith("#!") or SHELL.search(first))
        return False

    def _text_of(self, word: Word) -> tuple[Value | None, Source | None]:
        content = self._shell.written.content(word.value)
        source = self._shell.written.find(word) if content is None else None
        return source.value() if source else content, source

    def _script(self, word: Word, arguments: list[Word]) -> None:
        shell = self._shell
        text, source = self._text_of(word)
        if text is None:
            shell.gaps.append(shell.unknown(f"the script {_named(word)} was not found"))
            self._other([word, *arguments])
            return
        # A script may submit its own successor, or start itself again under a launcher.
        is_submitted = any(wrapper.name == "sbatch" for wrapper in self._wrappers[-1:])
        entries = self._open.count(source) if source else 0
        if not (entries and (is_submitted or (entries > 1 and shell.conditions))):
            self._child(partial(self.enter, text, source, word.value), word.value, arguments)

    def _child(self, action: Callable[[], object], name: Value, arguments: list[Word]) -> None:
        shell = self._shell
        state = shell.state.copy()
        state.variables = {}
        self._export(shell.state.exported(), state)
        state.name, state.options = name, ""
        state.arguments = tuple(word.value for word in arguments if not vanishes(word.value))
        ended = shell.subshell(action, state)
        if ended and ended.failure and not shell.conditions:
            shell.stopped = shell.stopped or ended.failure

    def enter(self, text: Value, source: Source | None, name: Value) -> None:
        """Follow a script from its first line, as its scheduler would start it."""
        outer = self.allocation
        submitted = [each for each in self._wrappers[-1:] if each.name == "sbatch"]
        directives = (
            schedulers.allocation_of(source) if source and (submitted or not outer) else None
        )
        if submitted:
            earlier = directives[0].settings if directives else ()
            directives = submitted[0]._replace(settings=earlier + submitted[0].settings), "SBATCH"
        if directives and self.follows_directives:
            self._allocate(*directives)
        try:
            self._read(text, source, name)
        finally:
            self.allocation = outer or self.allocation

    def _allocate(self, options: Wrapper, kind: str) -> None:
        shell = self._shell
        self.allocation = options
        if kind == "SBATCH":
            values = schedulers.slurm_variables(options, self.nodes, self.gpus_per_node)
            values["SLURM_SUBMIT_DIR"] = shell.state.folder
        else:
            job = Unknown("$PBS_JOBID is set by PBS", options.file, options.line, one_word=True)
            values = {"PBS_JOBID": unknown_value(job), "PBS_O_WORKDIR": shell.state.folder}
            values["PBS_NODEFILE"] = literal(schedulers.NODE_FILE)
            shell.written.write(
                values["PBS_NODEFILE"], schedulers.pbs_node_file(options, self.nodes)
            )
        self._export(values, shell.state)

    def _read(self, text: Value, source: Source | None, name: Value) -> None:
        shell = self._shell
        here, opened = shell.here, len(self._open)
        if source:
            self._open.append(source)
        shell.scripts.append(name)
        try:
            shell.run_text(text)
        finally:
            shell.scripts.pop()
            del self._open[opened:]
        shell.here = here

    def source(self, word: Word, arguments: list[Word] | None) -> None:
        """Follow `source`. A file that only puts tools on the path is passed over."""
        shell = self._shell
        if _SETS_UP_TOOLS.search(word.text):
            return
        text, source = self._text_of(word)
        if text is None or any_words(text[:1]):
            gap = shell.unknown(f"the sourced file {_named(word)} was not found")
            shell.gaps.append(gap)
            shell.missing_source = gap
            return
        with shell.with_arguments(arguments), shell.landing("return"):
            self._read(text, source, word.value)


def _named(word: Word) -> str:
    return word.text.replace(UNKNOWN, "...")[-200:]


def _is_unknown_prefix(words: list[Word]) -> bool:
    """Return whether an unknown word, such as a profiler, stands before a known program."""
    if not (words[1:] and any_words(words[0].value)) or alternatives_of(words[0]):
        return False
    name = program_name(words[1])
    return bool(PYTHON.fullmatch(name) or SHELL.fullmatch(name) or unwrap(words[1:]))

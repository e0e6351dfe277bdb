"""Following a script's statements in order, to find the programs that it would start."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

from meshwright.readers.bash import builtins, conditions, syntax
from meshwright.readers.bash.assignments import Assignments, assignment_in
from meshwright.readers.bash.branching import Action, Branching, Jump
from meshwright.readers.bash.conditions import Truth, negated, status_of, truth_of
from meshwright.readers.bash.expansion import Expander, quoting
from meshwright.readers.bash.outline import Simple, outline_of
from meshwright.readers.bash.programs import Programs
from meshwright.readers.bash.state import EitherFunction, ShellVariable, State, Status
from meshwright.readers.bash.syntax import Statement, statements_of
from meshwright.readers.bash.words import ShellWord, Substitution, Text
from meshwright.readers.bash.written_files import WrittenFiles
from meshwright.readers.files import Files
from meshwright.readers.values import (
    Passage,
    Unknown,
    Value,
    Word,
    may_split,
    part,
    text_of,
    unknown_in,
    unknown_value,
    vanishes,
)

MAX_ITERATIONS = 10_000
_MAX_PASSES, _MAX_POLLS = 5, 8
_DECLARING = ("export", "local", "declare", "typeset", "readonly")


class Shell(Branching):
    """Reads scripts as bash would run them. `programs` collects what they start."""

    def __init__(self, state: State, files: Files) -> None:
        super().__init__(state)
        self.expander = Expander(self, self._substitute)
        self.assignments = Assignments(self, self.expander)
        self.written = WrittenFiles(self, files)
        self.programs = Programs(self)
        self.has_file = self.written.exists
        self.presumed: Unknown | None = None
        """The status of the last program that nobody doubts will succeed, such as `mkdir`."""
        self.loops = self._testing = 0
        self._substituted = self._background = False

    def run_text(self, value: Value) -> None:
        """Follow text that is a script, such as a file or the argument of `eval`."""
        passage, offset = self.here
        fallback = passage.span(offset, offset + 1)
        self.spend(len(text_of(value)) // 256)
        outline = outline_of(Passage(quoting(value, False), fallback))
        self.run(statements_of(outline))

    def run(self, statements: Sequence[Statement]) -> None:
        if not statements:
            self.state.status = 0
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: Statement) -> None:
        if isinstance(node, Simple):
            self.here = node.passage, node.start
            self.spend()
            self._simple(node)
        elif isinstance(node, syntax.Chain):
            self._chain(node)
        elif isinstance(node, syntax.Pipeline):
            self._pipeline(node.stages)
        elif isinstance(node, syntax.Group):
            with self.written.redirected(node.closer.redirections if node.closer else []):
                self._group(node)
        elif isinstance(node, syntax.IfStatement):
            self.last_unset = None
            truth = self._test(node.test)
            self._choose(truth, partial(self.run, node.then), partial(self.run, node.otherwise))
        elif isinstance(node, syntax.CaseStatement):
            self.here, self.last_unset = (node.head.passage, node.head.start), None
            self._case(self.expander.value(node.head.words[0].parts), node.items)
        elif isinstance(node, syntax.WhileLoop):
            self._while(partial(self._loop_test, node), node.body)
        elif isinstance(node, syntax.ForLoop):
            self._for(node)
        elif isinstance(node, syntax.FunctionDefinition):
            self.state.functions = {**self.state.functions, node.name: node.body}
            self.state.status = 0
        else:
            place = node.outline.passage.place(node.offset)
            failure = Unknown(f"this is not valid bash: {node.problem}", *place)
            self.gaps.append(failure)
            self.state.status = 2
            raise Jump("exit", failure=failure)

    def _group(self, node: syntax.Group) -> None:
        if node.kind in "(&":
            outer, self._background = self._background, self._background or node.kind == "&"
            self.subshell(partial(self.run, node.body))
            self._background = outer
        elif node.kind == "!":
            self.state.status = status_of(negated(self._test(node.body)))
        else:
            self.run(node.body)

    def _test(self, statements: Sequence[Statement]) -> Truth:
        self._testing += 1
        try:
            self.run(statements)
        finally:
            self._testing -= 1
        return truth_of(self.state.status)

    def _loop_test(self, node: syntax.WhileLoop) -> Truth:
        truth = self._test(node.test)
        return negated(truth) if node.until else truth

    def _choose(self, truth: Truth, then: Action, otherwise: Action) -> None:
        if isinstance(truth, Unknown):
            self.fork(truth, then, otherwise)
            return
        action = then if truth else otherwise
        if self.last_unset is None:
            action()
            return
        # A script that only complains of a missing key or argument still shows what its job is.
        before, started = self.state.copy(), len(self.programs.commands)
        try:
            action()
        except Jump as jump:
            if jump.kind != "exit" or self.programs.has_launched(started):
                raise
            self.state = before

    def _chain(self, node: syntax.Chain) -> None:
        self.last_unset = None
        self._statement(node.links[0][1])
        for operator, links in groupby(node.links[1:], key=lambda link: link[0]):
            self._links([statement for _, statement in links], on_success=operator == "&&")

    def _links(self, statements: list[Statement], *, on_success: bool) -> None:
        """Follow statements that the same operator joins, for as long as it lets them run."""

        def follow() -> None:
            self._statement(statements[0])
            if statements[1:]:
                self._links(statements[1:], on_success=on_success)

        status, skip = self.state.status, partial(self._set_status, int(on_success))
        truth = truth_of(status)
        if on_success and status is self.presumed and not self._testing:
            follow()
        elif isinstance(truth, Unknown):
            self.fork(truth, follow, skip)
        elif truth == on_success:
            self._choose(True, follow, skip)

    def _set_status(self, status: int) -> None:
        self.state.status = status

    def _pipeline(self, stages: list[Statement]) -> None:
        given = self.state.input
        for stage in stages[:-1]:
            self.state.input = self.captured(partial(self._statement, stage))
        self.subshell(partial(self._statement, stages[-1]))
        self.state.input = given

    def _case(self, value: Value, items: list[syntax.CaseItem]) -> None:
        for index, item in enumerate(items):
            truths = [conditions.matches(self, value, word.parts) for word in item.patterns.words]
            truth = True if True in truths else next(filter(None, truths), False)
            if truth:
                rest = partial(self._case, value, items[index + 1 :])
                self._choose(truth, partial(self._case_body, value, items[index:]), rest)
                return
        self.state.status = 0

    def _case_body(self, value: Value, items: list[syntax.CaseItem]) -> None:
        self.run(items[0].body)
        if items[1:] and items[0].terminator != ";;":
            follow = self._case_body if items[0].terminator == ";&" else self._case
            follow(value, items[1:])

    def _iteration(self, body: list[Statement], step: Action = lambda: None) -> None:
        self.loops += 1
        try:
            with self.landing("continue"):
                self.run(body)
        finally:
            self.loops -= 1
        step()

    def _while(
        self, test: Callable[[], Truth], body: list[Statement], step: Action = lambda: None
    ) -> None:
        once = partial(self._iteration, body, step)
        status: Status = 0
        with self.landing("break"):
            for count in range(MAX_ITERATIONS + 1):
                before, pending = self.state.copy(), len(self.pending)
                truth = test()
                if truth is False:
                    self.state.status = status
                    return
                if truth is True:
                    once()
                    status, cause = self.state.status, self._doubt_since(pending)
                    if not cause and self._never_ends(before, count):
                        break
                    truth = cause or truth
                if isinstance(truth, Unknown):
                    self._repeat(truth, lambda: (once(), test()))
                    return
            # A loop that watches the job, or restarts it, is meant to go on for ever.
            if self._background or (count < MAX_ITERATIONS and self.programs.has_launched(0)):
                raise Jump("exit")
            raise self.refuse(f"a loop runs more than the limit of {MAX_ITERATIONS:,} times")

    def _never_ends(self, before: State, count: int) -> bool:
        now = self.state
        is_same = now.arguments is before.arguments and now.input is before.input
        return (is_same and now.variables == before.variables) or (self._background and count > 64)

    def _doubt_since(self, mark: int) -> Unknown | None:
        """Return an unknown condition under which a loop has just been left, if there is one."""
        leaving = (cause for jump, _, cause in self.pending[mark:] if not jump.failure)
        return next(leaving, None)

    def _repeat(self, cause: Unknown, action: Action) -> None:
        """Follow a loop of unknown length, until all that it changes has become unknown."""
        muted, tainted = self.programs.muted, None
        try:
            for _ in range(_MAX_PASSES):
                self.fork(cause, action)
                before, tainted = tainted, self._tainted()
                self.programs.muted = True
                if before == tainted:
                    break
        finally:
            self.programs.muted = muted

    def _tainted(self) -> set[str]:
        variables = self.state.variables.items()
        return {name for name, each in variables if any(map(unknown_in, each.items.values()))}

    def _for(self, node: syntax.ForLoop) -> None:
        head = node.head
        self.here = head.passage, head.start
        if head.kind == "((":
            first, test, step = (partial(self._arithmetic, word) for word in head.words)
            first()
            self._while(test if head.words[1].text.strip() else lambda: True, node.body, step)
            return
        values = list(self.state.arguments)
        if head.kind != "arguments":
            values = [value for word in head.words[1:] for value in self._listed(word, head.kind)]

        def once(value: Value) -> None:
            self.spend()
            self.assign(head.words[0].text, value)
            self._iteration(node.body)

        self.state.status = 0
        with self.landing("break"):
            pending = len(self.pending)
            for count, value in enumerate(values):
                # A loop that polls until something is ready need not be followed to its end.
                polled = self._doubt_since(pending) if count > _MAX_POLLS else None
                if unknown := polled or may_split(value):
                    self._repeat(
                        unknown, partial(once, unknown_value(unknown.derived(one_word=True)))
                    )
                elif not vanishes(value):
                    once(value)
                if polled:
                    break

    def _listed(self, word: ShellWord, keyword: str) -> list[Value]:
        plain = [text_of(p.value) for p in word.parts if isinstance(p, Text) and not p.quoted]
        if keyword == "select" or re.search(r"[*?]", "".join(plain)):
            return [unknown_value(self.unknown("the loop's list is known only where the job runs"))]
        return [each.value for each in self.expander.words([word])]

    def _arithmetic(self, word: ShellWord) -> Truth:
        number = self.evaluate(self.expander.value(word.parts), is_test=True)
        return number if isinstance(number, Unknown) else number != 0

    def _substitute(self, node: Substitution) -> Value:
        here = self.here
        output = self.captured(partial(self.run, statements_of(node.script)))
        self.here, self._substituted = here, True
        if node.is_file:
            return self.written.temporary(output)
        end = len(text_of(output).rstrip("\n"))
        return part(output, 0, end)

    def _simple(self, node: Simple) -> None:
        if node.kind == "[[":
            self.state.status = conditions.double_bracket_test(self, node.words)
            return
        if node.kind == "((":
            self.state.status = status_of(self._arithmetic(node.words[0]))
            return
        count = next(
            (i for i, w in enumerate(node.words) if not assignment_in(w.text)), len(node.words)
        )
        prefixes, written = node.words[:count], node.words[count:]
        if written and written[0].text in _DECLARING:
            with self.written.redirected(node.redirections):
                self.assignments.declare(written[0].text, written[1:])
            return
        self._substituted = False
        words = self.expander.words(written)
        while words and vanishes(words[0].value):
            del words[0]
        with self.written.redirected(node.redirections):
            if words:
                with self._temporarily(prefixes):
                    self.call(words)
            else:
                for word in prefixes:
                    self.assignments.perform(word)
                if not self._substituted:
                    self.state.status = 0

    @contextmanager
    def _temporarily(self, prefixes: list[ShellWord]) -> Iterator[None]:
        saved: dict[str, ShellVariable | None] = {}
        for word in prefixes:
            name = re.split(r"[\[+=]", word.text, maxsplit=1)[0]
            saved.setdefault(name, self.state.variables.get(name))
            self.assignments.perform(word)
            self.assignments.mark(name, "x")
        try:
            yield
        finally:
            self.assignments.restore(saved)

    def call(self, words: list[Word], *, functions: bool = True) -> None:
        """Follow a function, a builtin or a program."""
        name = text_of(words[0].value)
        if functions and name in self.state.functions:
            self._function(self.state.functions[name], words[1:])
        elif name in builtins.BUILTINS:
            self.state.status, last = 0, self.state.status
            builtins.BUILTINS[name](builtins.BuiltinCall(self, name, words[1:], last))
        else:
            self.programs.start(words)

    def _function(self, body: Statement | EitherFunction, words: list[Word]) -> None:
        if isinstance(body, EitherFunction):
            self.fork(body.cause, *(partial(self._function, each, words) for each in body[1:]))
            return
        with self.with_arguments(words), self.assignments.local_scope(), self.landing("return"):
            self._statement(body)

    @contextmanager
    def with_arguments(self, words: Sequence[Word] | None) -> Iterator[None]:
        """Go one level deeper, with new positional parameters unless `words` is None."""
        outer = self.state.arguments
        if words is not None:
            self.state.arguments = tuple(word.value for word in words if not vanishes(word.value))
        self.depth += 1
        try:
            self.spend()
            yield
        finally:
            self.depth -= 1
            if words is not None:
                self.state.arguments = outer

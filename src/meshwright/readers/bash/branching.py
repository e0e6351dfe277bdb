"""Following both sides of a condition that only running the script would settle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from meshwright.readers.bash.state import State, Status
from meshwright.readers.bash.variables import Variables
from meshwright.readers.values import Unknown, Value

Action = Callable[[], object]


class Jump(Exception):
    """`exit`, `return`, `break` or `continue` on its way to where it ends."""

    def __init__(self, kind: str, levels: int = 1, failure: Unknown | None = None) -> None:
        super().__init__(kind)
        self.kind, self.levels = kind, levels
        self.failure = failure
        """Where and why the script gives up, if it does not end in the ordinary way."""


class Branching(Variables):
    """The part of a shell that keeps track of what may or may not have happened."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.conditions: list[Unknown] = []
        """The unknown conditions around the command at hand."""
        self.pending: list[tuple[Jump, State, Unknown]] = []
        """Jumps that were taken in one branch only. Their states rejoin where they land."""
        self.stopped: Unknown | None = None

    def fork(self, cause: Unknown, first: Action, second: Action = lambda: None) -> None:
        """Follow two branches, and go on with what is known whichever was taken."""
        before, finished, jumped = self.state, [], []
        self.spend(1 + len(before.variables) // 256)
        self.conditions.append(cause)
        try:
            for action in (first, second):
                self.state = before.copy()
                try:
                    action()
                    finished.append(self.state)
                except Jump as jump:
                    jumped.append((jump, self.state, cause))
        finally:
            self.conditions.pop()
        if not finished:
            jumped.sort(key=lambda each: (each[0].kind != "exit", not each[0].failure))
            self.pending.append(jumped[0])
            self.state = jumped[1][1]
            raise jumped[1][0]
        self.pending += jumped
        self.state = finished[0]
        if finished[1:]:
            self.state.join(finished[1], cause)

    @contextmanager
    def landing(self, *kinds: str) -> Iterator[list[Jump]]:
        """End some kinds of jump here. The list gets the one that was taken for certain."""
        mark = len(self.pending)
        taken: list[Jump] = []

        def lands(jump: Jump) -> bool:
            if "break" in kinds and jump.levels > 1:
                jump.levels -= 1
                return False
            return jump.kind in kinds and jump.levels == 1

        passing = None
        try:
            yield taken
        except Jump as jump:
            if lands(jump):
                taken.append(jump)
            else:
                passing = jump
        arrivals, self.pending = self.pending[mark:], self.pending[:mark]
        for arrival in arrivals:
            if not lands(arrival[0]):
                self.pending.append(arrival)
            elif passing:  # The other path leaves, so the script goes on with this one alone.
                self.pending.append((passing, self.state, arrival[2]))
                passing, self.state = None, arrival[1]
            else:
                self.state.join(arrival[1], arrival[2])
                if taken and not arrival[0].failure:  # So the script may also end well.
                    taken[0] = arrival[0]
        if passing:
            raise passing

    def subshell(self, action: Action, state: State | None = None) -> Jump | None:
        """Follow commands in a copy of the state. Return the jump that ended them, if one did."""
        outer, self.state = self.state, state or self.state.copy()
        self.depth += 1
        self.spend(1 + len(outer.variables) // 256)
        try:
            with self.landing("exit", "return", "break", "continue") as taken:
                action()
        finally:
            self.depth -= 1
            inner, self.state = self.state, outer
        outer.files, outer.status = inner.files, inner.status
        outer.input, outer.output = inner.input, inner.output
        return taken[0] if taken else None

    def captured(self, action: Action) -> Value:
        """Return what some commands print when they run in a subshell."""
        printed, self.state.output = self.state.output, ()
        self.subshell(action)
        output, self.state.output = self.state.output, printed
        return output or ()

    def print(self, value: Value, status: Status = 0) -> None:
        self.state.status = status
        if self.state.output is not None:
            self.state.output = self.sized(self.state.output + value)

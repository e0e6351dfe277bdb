"""Choosing the nodes of each attempt, and getting a job away from bad ones."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from meshwright.agent.results import Failure, Result, load_result
from meshwright.backends import find_backend
from meshwright.backends.bad_nodes import BadNodeList, listed_sites
from meshwright.backends.interface import Outage, Scheduler
from meshwright.base.errors import MeshwrightError
from meshwright.base.launch import NODE_CHECK, Launch
from meshwright.base.rundir import Attempt, SubmissionDir
from meshwright.base.streams import say
from meshwright.base.units import format_duration, format_names

_NOT_A_FAULT = ("time_limit", "preempted", "nan_loss")
Execute = Callable[[Launch, Attempt], Result]


class Recovery:
    """One job's knowledge of its nodes. Only a batch system has others to choose from."""

    def __init__(
        self, launch: Launch, place: SubmissionDir, first_attempt: int, execute: Execute
    ) -> None:
        self._launch, self._place, self._run = launch, place, place.run
        self._first_attempt, self._execute = first_attempt, execute
        backend = find_backend(launch.target.backend)
        self._scheduler = backend if isinstance(backend, Scheduler) else None
        self._bad: dict[str, str] = {}
        """The nodes that this job has found bad, with the reasons."""
        self._held: list[str] = []
        self._hosts: list[str] = []
        self._check_due = launch.node_check in ("before", "always", "only")
        self._warnings: list[str] = []
        self.repeated = False
        """Whether the last failure only repeated the one before it."""

    @cached_property
    def _list(self) -> BadNodeList | None:
        with suppress(MeshwrightError):
            return BadNodeList(self._scheduler.site_name()) if self._scheduler else None
        return None

    def _nodes_held(self) -> list[str]:
        with suppress(Outage):
            return self._scheduler.nodes_held(self._launch) if self._scheduler else []
        return self._held

    def _usable(self) -> list[str]:
        """Return the job's nodes that it has not found bad, with the site's bad ones last."""
        listed = self._list.nodes() if listed_sites() and self._list else {}
        if self._launch.target.spares or self._bad or listed:
            self._held = self._nodes_held()
        usable = [name for name in self._held if name not in self._bad]
        return sorted(usable, key=lambda name: name in listed)

    def _on(self, hosts: list[str]) -> Launch:
        if len(self._held) == self._launch.nodes and not self._launch.target.spares:
            return self._launch
        target = replace(self._launch.target, hosts=tuple(hosts))
        return replace(self._launch, nodes=len(hosts), target=target)

    def next_launch(self) -> Launch:
        """Return the launch of the next attempt, on the best nodes that the job holds."""
        usable = self._usable()
        hosts = [*usable, *(name for name in self._held if name in self._bad)]
        self._hosts = hosts[: self._launch.nodes]
        if len(self._hosts) < self._launch.nodes:
            return self._launch
        listed = self._list.nodes() if self._list else {}
        if used := [name for name in self._hosts if name in listed or name in self._bad]:
            self._warn(f"the job runs on the bad nodes {format_names(used)}, for want of others")
        return self._on(self._hosts)

    def check_before_attempt(self) -> Result | None:
        """Run the node check if it is due. Return a result if the attempt is not to start."""
        if not self._check_due:
            return None
        bad_before, result = len(self._bad), self._check()
        if self._launch.node_check == "only":
            return result or Result("succeeded")
        if result and not (len(self._bad) > bad_before and self.has_enough_nodes()):
            return result
        self._check_due = False
        return None

    def _check(self) -> Result | None:
        from meshwright.backends.node_check import check_nodes

        usable = self._usable()
        launch = self._on(usable) if len(usable) >= self._launch.nodes else self._launch
        found = check_nodes(launch, self._run, self._execute)
        if found.stopped:
            if failure := found.stopped.failure:
                message = f"the node check did not finish: {failure.message}"
                failure = replace(failure, message=message, role=None, rank=None, ranks=())
            return replace(found.stopped, failure=failure)
        for note in found.notes:
            self._warn(f"node check: {note}")
        bad = {found.names.get(node, f"node {node}"): why for node, why in found.bad.items()}
        if not bad:
            say(f"node check: no fault found on {format_names(found.names.values())}")
            return None
        name, reason = next(iter(bad.items()))
        message = f"{format_names(bad)} failed the node check: {reason}"
        if launch.nodes > 1 and 2 * len(found.bad) > launch.nodes:
            advice = "Most nodes fail alike, so look at the job's image, modules and `cluster`."
            return Result("failed", Failure("error", message, advice=advice))
        self._leave_out(bad)
        node = name if len(bad) == 1 else None
        failure = Failure("hardware", message, NODE_CHECK, node=node, at_fault="node")
        return Result("failed", failure)

    def _leave_out(self, bad: dict[str, str]) -> None:
        if self._scheduler is None or not bad:
            return
        # PBS may give a node's name with its domain, and the node itself without.
        self._held = self._held or self._nodes_held()
        held = {name.partition(".")[0]: name for name in self._held}
        bad = {
            name if name in self._held else held.get(name.partition(".")[0], name): reason
            for name, reason in bad.items()
        }
        self._bad |= bad
        duration_s = self._launch.target.bad_node_s
        for name, reason in bad.items():
            listed = ""
            if self._list and duration_s:
                try:
                    self._list.add(name, reason, duration_s, self._run.id)
                    listed = f", and is listed so for {format_duration(duration_s)}"
                except (MeshwrightError, OSError) as error:
                    listed = f", and could not be listed ({error})"
            self._warn(f"{name} is a bad node{listed}: {reason}")

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            say(text)

    def has_enough_nodes(self) -> bool:
        """Return whether the job can do without its bad nodes, and any that it has lost."""
        return not (self._bad or self._hosts) or len(self._usable()) >= self._launch.nodes

    def assess(self, result: Result, attempt: Attempt, *, has_restarts: bool) -> Result:
        """Learn from an attempt's end, and return its result with what was learnt."""
        failure, self.repeated = result.failure, False
        if failure and failure.role != NODE_CHECK and failure.kind not in _NOT_A_FAULT:
            result = self._assess_failure(result, failure, attempt, has_restarts)
        warnings = dict.fromkeys((*result.warnings, *self._warnings))
        return replace(result, warnings=tuple(warnings))

    def _assess_failure(
        self, result: Result, failure: Failure, attempt: Attempt, has_restarts: bool
    ) -> Result:
        earlier = self._earlier_results(attempt)
        step = self._repeated_step(failure, attempt, earlier)
        bad_before, suspect = len(self._bad), ""
        if self._scheduler:
            from meshwright.backends.node_faults import find_node_faults

            faults = find_node_faults(self._launch, attempt, result, earlier)
            suspect = faults.suspect
            for name in faults.cleared:
                self._clear(name)
            # At one step both times it may be the program's fault, which another node will show.
            can_move = has_restarts or len(self._usable()) > self._launch.nodes
            if step is None or can_move:
                self._leave_out(faults.bad)
        has_found = len(self._bad) > bad_before
        # A resume starts afresh, since its user may have mended the cause.
        if step is not None and not has_found and attempt.number > self._first_attempt:
            self.repeated = True
            self._warn(f"the same error came after step {step} twice, so it is not retried")
        checks = self._launch.node_check in ("after_failure", "always")
        if checks and not has_found and failure.at_fault != "program" and failure.role:
            self._check()
        usable = self._usable() if self._hosts else []
        replaced = len(usable) >= self._launch.nodes and not set(self._hosts) <= set(usable)
        on_spare = replaced and bool(self._launch.target.spares)
        self.repeated &= not replaced
        return replace(result, suspect=suspect, replaced_by_spare=on_spare)

    def _clear(self, name: str) -> None:
        with suppress(OSError):
            was_listed = self._list and self._list.remove(name, self._run.id)
            if self._bad.pop(name, None) or was_listed:
                self._warn(f"{name} is cleared, since its rank has failed on another node too")

    def _earlier_results(self, attempt: Attempt) -> list[Result]:
        results: list[Result] = []
        for number in range(1, attempt.number):
            with suppress(MeshwrightError):
                results += filter(None, [load_result(self._run.attempt(number).result)])
        return results

    def _repeated_step(
        self, failure: Failure, attempt: Attempt, earlier: list[Result]
    ) -> int | None:
        before = earlier[-1] if earlier else None
        if not (before and before.failure):
            return None
        if failure.at_fault != "program" and (failure.at_fault or failure.rank is None):
            return None
        from meshwright.backends.repeats import is_same_error, step_of_both

        if not is_same_error(before.failure, failure):
            return None
        return step_of_both(self._run.attempt(before.attempt or 0), attempt, failure)

    def resubmit(self) -> bool:
        """Queue the run again without the bad nodes, and return whether that has been done."""
        module = "meshwright.runs.resubmit"
        argv = [sys.executable, "-P", "-m", module, str(self._place.path), *self._bad]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, check=False)
        following = self._run.submission(self._place.number + 1)
        return not done.returncode or following.path.exists()

"""A search's past: every program and step in its record, from which it resumes."""

import hashlib
import os
import time
from collections.abc import Sequence
from statistics import fmean

from meshwright.base.errors import InputError, MeshwrightError
from meshwright.base.files import write_atomic
from meshwright.base.search_record import ROOT, Body, Record
from meshwright.base.secrets import Redactor
from meshwright.engines.evolve.evaluator import Verdict
from meshwright.engines.evolve.settings import SearchSettings
from meshwright.engines.evolve.tasks import Task
from meshwright.workloads.evolve.goal import Goal
from meshwright.workloads.evolve.islands import Archipelago, Island, Program
from meshwright.workloads.evolve.scores import Evaluate
from meshwright.workloads.evolve.stored import IslandLoader, dump_island

_FIRST_MEASUREMENTS = 2


class History:
    def __init__(
        self, record: Record, task: Task, settings: SearchSettings, secrets: Sequence[str] = ()
    ) -> None:
        self.record, self._task, self._settings = record, task, settings
        self.steps = 0
        self.programs: dict[str, Program] = {}
        self._by_source: dict[str, Program] = {}
        self._stored_snapshots = [0] * settings.islands
        self._redactor = Redactor(os.environ, secrets)

    def _identity(self) -> Body:
        """Return what must be the same for stored scores and islands to mean the same."""
        task = self._task
        text = repr((task.program, task.reference, sorted(task.sizes.items()), task.metric))
        return {
            "program": hashlib.sha256(text.encode()).hexdigest(),
            "direction": task.direction,
            "islands": self._settings.islands,
        }

    def open(self, evaluate: Evaluate) -> Archipelago:
        """Return the islands as the last step left them, or new ones after a first measurement."""
        task, settings, record = self._task, self._settings, self.record
        start = record.read_start() if record.started else self._measure_first(evaluate)
        for key, value in self._identity().items():
            if start[key] != value:
                raise InputError(
                    f"this search began with another value of `{key}`",
                    file=record.folder,
                    remedy="Resume it as it was, or start a new run.",
                )
        target = task.target if settings.target is None else settings.target
        goal = Goal.of(task.direction, start["first"], target)
        root = self.add_program(Program(ROOT, goal.first, task.program))
        record.write_start(start | {"target": goal.target})
        archipelago = Archipelago(settings, goal, [Island([root]) for _ in range(settings.islands)])
        self._replay(archipelago.islands)
        write_atomic(record.best(task.suffix), archipelago.best.source)
        return archipelago

    def _measure_first(self, evaluate: Evaluate) -> Body:
        scores = []
        for _ in range(_FIRST_MEASUREMENTS):
            verdict = evaluate(self._task.program)
            if verdict.score is None:
                raise MeshwrightError(
                    f"the task's own program does not score ({verdict.status}): {verdict.message}",
                    remedy="`mw score TASK` tries it alone.",
                )
            scores.append(verdict.score)
        task = self._task
        first = fmean(scores) if task.kind == "folder" else 1.0  # A kernel is its own baseline.
        return {"task": task.name, "suffix": task.suffix, "first": first, **self._identity()}

    def _replay(self, islands: list[Island]) -> None:
        loader = IslandLoader(self.programs)
        for body in self.record.read_steps():
            for row in body["samples"]:
                if row["program"] == row["id"]:
                    source = self.record.read_program(row["id"], self._task.suffix)
                    self._remember(Program(row["id"], row["score"], source))
            for island, stored in zip(islands, body["islands"], strict=True):
                loader.load(island, stored)
            self.steps += 1
        self._stored_snapshots = [len(island.snapshots) for island in islands]

    def _remember(self, program: Program) -> None:
        self.programs[program.id] = self._by_source[program.source] = program

    def add_program(self, program: Program) -> Program:
        """Store a program, or return the earlier one that has its text."""
        if program.source not in self._by_source:
            write_atomic(self.record.program(program.id, self._task.suffix), program.source)
            self._remember(program)
        return self._by_source[program.source]

    def add_transcript(self, id: str, entries: list[tuple[str, str]]) -> None:
        # Before redacting, since a reply may hold half of a character.
        texts = ((title, text.encode(errors="replace").decode()) for title, text in entries)
        self.record.write_transcript(id, [(title, self._redactor.text(x)) for title, x in texts])

    def add_step(
        self,
        archipelago: Archipelago,
        samples: list[Body],
        verdicts: list[Verdict],
        started: float,
        figures: Body,
    ) -> None:
        islands, best = archipelago.islands, archipelago.best
        body = {
            **figures,
            "best_program": best.id,
            "started": started,
            "ended": time.time(),
            "samples": samples,
            "leases": [[v.device, v.asked, v.started, v.ended] for v in verdicts if v.device],
            "islands": list(map(dump_island, islands, self._stored_snapshots)),
        }
        self.record.write_step(self.steps + 1, body)
        self.steps += 1
        self._stored_snapshots = [len(island.snapshots) for island in islands]
        write_atomic(self.record.best(self._task.suffix), best.source)

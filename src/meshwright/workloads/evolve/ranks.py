"""The ranks of a search that has local models.

The search runs in threads of the last rank, on whose node the pool lies. That rank's main thread
turns the search's requests into commands, which all ranks carry out: generate, learn or end.
"""

import queue
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.base.search_record import Body
from meshwright.engines.evolve import IMPLEMENT, ROLLOUT
from meshwright.engines.evolve.settings import EvolveSettings
from meshwright.workloads.evolve.local import LocalModels
from meshwright.workloads.evolve.search import Sample, in_thread
from meshwright.workloads.evolve.session import open_record, run_search, unsaved_step_warning
from meshwright.workloads.evolve.talk import Question, Reply
from meshwright.workloads.loop import StopRequest, open_context

# Samples ask at about the same time, and a batch of their questions costs little more than one.
_GATHER_S = 0.05
_LOOK_FOR_SIGNALS_S = 0.1


@dataclass(frozen=True)
class _RankCommand:
    do: str
    """A generating call's name, `learn`, `say` or `end`."""
    items: list[Any]


class _RequestBroker:
    """Runs the search in a thread, and batches its requests into commands for all ranks."""

    def __init__(self, folder: Path, settings: EvolveSettings, calls: list[str]) -> None:
        self._requests: queue.Queue[tuple[str, Any, Future[Any]]] = queue.Queue()
        self._waiting: list[tuple[str, Any, Future[Any]]] = []
        self._served: list[Future[Any]] = []
        self._awaits_step_line = False
        parts = {"advisor": ROLLOUT, "implementer": IMPLEMENT}
        local = {part: _BrokeredModel(self, call) for part, call in parts.items() if call in calls}
        learn = self._learn if settings.trains else None
        self.search = in_thread(partial(run_search, folder, settings, local, learn, self._say))
        self.search.add_done_callback(lambda _: self._requests.put(("end", None, Future())))

    def request(self, do: str, item: Any) -> Any:
        future: Future[Any] = Future()
        self._requests.put((do, item, future))
        return future.result()

    def _say(self, line: str) -> None:
        self.request("say", line)

    def _learn(self, step: int, samples: list[Sample]) -> Body:
        rewards = np.array([np.nan if s.reward is None else s.reward for s in samples])
        return dict(self.request("learn", (step, [s.talk.trace for s in samples], rewards)))

    def next_command(self, stop: StopRequest) -> _RankCommand:
        while not self._waiting and (self._awaits_step_line or not stop.number):
            with suppress(queue.Empty):
                self._waiting.append(self._requests.get(timeout=_LOOK_FOR_SIGNALS_S))
        do = self._waiting[0][0] if self._waiting else ""
        # A step that is already stored still gets its update and its line.
        if stop.number and do not in ("learn", "say"):
            return _RankCommand("end", [128 + stop.number])
        self._awaits_step_line = do == "learn"
        if do == "end":
            return _RankCommand(do, [int(self.search.exception() is not None)])
        with suppress(queue.Empty):
            while do in (ROLLOUT, IMPLEMENT):
                self._waiting.append(self._requests.get(timeout=_GATHER_S))
        taken = [each for each in self._waiting if each[0] == do]
        self._waiting = [each for each in self._waiting if each[0] != do]
        self._served = [future for _, _, future in taken]
        return _RankCommand(do, [item for _, item, _ in taken])

    def answer(self, results: list[Any]) -> None:
        for future, result in zip(self._served, results, strict=True):
            future.set_result(result)


@dataclass(frozen=True)
class _BrokeredModel:
    broker: _RequestBroker
    call: str

    def ask(self, question: Question) -> Reply:
        reply: Reply = self.broker.request(self.call, question)
        return reply


def run(folder: Path) -> int:
    """Search as the plan and the settings in `folder` say, and return the exit status."""
    context = open_context(folder, EvolveSettings)
    world, models = context.world, LocalModels(context)
    leads = world.rank == world.size - 1
    with closing(models), StopRequest() as stop:
        broker = (
            _RequestBroker(folder, context.settings, list(context.plan.order)) if leads else None
        )
        while True:
            command = world.gather(broker.next_command(stop) if broker else _RankCommand("", []))[
                -1
            ]
            if command.do == "end":
                break
            results: list[Any] = [None] * len(command.items)
            if command.do == "say":
                world.say("\n".join(command.items))
            elif command.do == "learn":
                with models.schedule.stepping(command.do):
                    results = [models.learn(*command.items[0])]
            else:
                with models.schedule.stepping(command.do):
                    results = models.answer(command.do, command.items)
            if broker:
                broker.answer(results)
        # The step under way is given up, and what was learnt before it is saved.
        status: int = command.items[0]
        models.finish(export=status == 0)
        models.schedule.end(
            unsaved_step_warning(open_record(folder).last_step() + 1) if status >= 128 else ""
        )
    if broker and status < 128 and (error := broker.search.exception()):
        raise error
    # After an error the other ranks exit with 0, so only the rank with the cause reports it.
    return status if status >= 128 else 0

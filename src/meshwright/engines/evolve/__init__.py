"""The built-in evolve engine: a search for better programs, with an advisor that learns from it."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

from meshwright.base.errors import InputError, nearest
from meshwright.base.files import cache_root, document_text
from meshwright.base.search_record import FOLDER, SearchRecord
from meshwright.engines.builtin import common
from meshwright.engines.builtin.resuming import check_checkpoint, training_traits
from meshwright.engines.builtin.rollout import RolloutSettings, check_vllm, with_rollout
from meshwright.engines.builtin.settings import SETTINGS_FORMAT, planned, stored_role
from meshwright.engines.evolve.evaluator import check_evaluation
from meshwright.engines.evolve.resuming import check_search, refuse_changes, search_traits
from meshwright.engines.evolve.settings import MODELS, POLICY_KEYS, EvolveSettings, read_settings
from meshwright.engines.evolve.tasks import NO_DESCRIPTION, Task, load_task
from meshwright.engines.interface import Command, Engine, Role, SettingError, Settings
from meshwright.spec.pkpo import allowed_k, explain_k

if TYPE_CHECKING:
    from meshwright.base.rundir import RunDir
    from meshwright.spec.job import Job, WrittenCall

ROLLOUT, IMPLEMENT, TRAIN = "rollout", "implement", "train"
"""The flow's calls: the advisor generates, a local implementer generates, the advisor trains."""

_PROMPT_LEN, _RESPONSE_LEN = 6144, 2048
_SAMPLING = (
    *RolloutSettings.model_fields,
    *("temperature", "top_k", "top_p", "collective_timeout"),
    *("tokenizer", "chat_template", "chat_template_kwargs"),
)
_LEARNING = {*POLICY_KEYS} - {*_SAMPLING, "steps", "seed", "memory_cap"}


class EvolveEngine(common.BuiltinEngine):
    name = "evolve"
    flows: tuple[str, ...] = ("grpo",)
    zero_stages: ClassVar = {"train": (0, 3), "generate": (0,)}

    def configured(self, settings: Settings) -> Engine:
        if settings.get("advisor") in (None, "local") or settings.get("implementer") == "local":
            return self
        return _ENDPOINTS_ONLY

    def prepare(self, job: Job, settings: Settings | None = None) -> Job:
        chosen = read_settings(settings or {})
        _check_models(chosen)
        job = with_rollout(job, chosen)
        if job.flow == (calls := _calls(chosen)):
            return job
        if not isinstance(job.flow, str) or job.flow.lower() not in self.flows:
            name = job.flow if isinstance(job.flow, str) else "written"
            raise InputError(
                f"the evolve engine has its own flow, not a {name} one", remedy="Remove `flow`."
            )
        batch = job.batch
        if batch.global_batch or batch.per_gpu or batch.samples_per_prompt:
            raise SettingError(
                ("settings",),
                "an evolve step has `groups` samples on each of `islands`, and no other batch size",
                remedy="Keep only lengths and minibatches under `batch`.",
            )
        batch = replace(batch, global_batch=chosen.groups, samples_per_prompt=chosen.islands)
        if not batch.seq_len:
            room = job.model.positions or _PROMPT_LEN + _RESPONSE_LEN
            response_len = batch.response_len or min(_RESPONSE_LEN, room // 4)
            prompt_len = batch.prompt_len or max(1, min(_PROMPT_LEN, room - response_len))
            batch = replace(batch, prompt_len=prompt_len, response_len=response_len)
        # Pins may stay in the recipe when training is switched off.
        pins = {name: pin for name, pin in job.pins.items() if name != TRAIN or chosen.trains}
        all_gpus = job.all_gpus and not any(pin.gpus for pin in pins.values())
        return replace(job, flow=calls, batch=batch, pins=pins, all_gpus=all_gpus)

    def command(self, role: Role) -> Command:
        settings = read_settings(role.settings)
        _check_models(settings)
        _check_search(settings)
        notes = []
        if settings.islands == 1 and settings.crossover:
            notes.append("with one island there is no crossover")
        if task := _task(role, settings):
            _check_task(task, settings)
            notes += _task_notes(task)
        if (pool := _pool(role, settings)) != settings.pool:
            settings = settings.model_copy(update={"pool": pool})
        if role.pools is not None and not pool:
            notes.append("there is no pool, so candidates run on the CPU, one at a time")
        if any(map(settings.endpoints, MODELS)) and not role.run and not find_spec("openai"):
            remedy = "Install meshwright with its `evolve` extra."
            raise SettingError(("engine",), "an endpoint needs the openai package", remedy=remedy)
        if self.planned:
            start = common.start(self.name, role, settings)
            notes += check_vllm(role, planned(role)[1], settings)
        else:
            start = _one_process(role, settings)
        return replace(start, notes=tuple(notes))

    def check_resume(self, role: Role, run: RunDir, *, recompiled: bool) -> list[str]:
        role = role if recompiled else stored_role(role)
        settings, record = read_settings(role.settings), SearchRecord(run.path / FOLDER / role.name)
        if (task := _task(role, settings)) is None:
            return []
        done, fault = check_search(record, task, settings)
        notes = [fault] if fault else []
        if record.started and "traits" not in record.read_start():
            _compare_with_last_attempt(role, record, task, settings)
            notes.append("its record has no digest of the evaluator, so an edit would go unnoticed")
        for part in MODELS:
            for name in settings.endpoints(part):
                record.read_usage(name)
        notes.append(f"the search resumes after step {done}" if done else "the search starts over")
        if settings.trains:
            parent = run.checkpoints / role.name
            folder, found = check_checkpoint(role, parent, EvolveSettings, training_traits)
            start = f"resumes after step {folder.step}" if folder else "starts over, untrained"
            notes += [*found, f"the advisor {start}"]
        return notes


def _compare_with_last_attempt(
    role: Role, record: SearchRecord, task: Task, settings: EvolveSettings
) -> None:
    """Refuse changes since the last attempt, for records that do not store their traits."""
    before = {}
    with suppress(InputError):
        old = read_settings(stored_role(role).settings)
        before = search_traits(load_task(old.task, role.workdir, old.sizes), old)
    # The record's own digest covers these, and an earlier resume may have stored wrong ones.
    for covered in ("the task's metric", "settings.sizes"):
        before.pop(covered, None)
    refuse_changes(record, before, search_traits(task, settings))


class _EndpointsOnly(EvolveEngine):
    """The engine when both models are endpoints: it needs no plan, and runs as one process."""

    planned = False
    flows = ()


def _calls(settings: EvolveSettings) -> tuple[WrittenCall, ...]:
    from meshwright.spec.job import WrittenCall

    calls = []
    if settings.advisor == "local":
        calls.append(WrittenCall(ROLLOUT, "generate", reads=("prompts",), writes=("advice",)))
    if settings.implementer == "local":
        reads = ("advice",) if calls else ("prompts",)
        calls.append(WrittenCall(IMPLEMENT, "generate", "implementer", reads, writes=("code",)))
    if not calls:
        raise InputError("both of the search's models are endpoints, so there is nothing to plan")
    if settings.trains:
        calls.append(WrittenCall(TRAIN, "train", reads=calls[-1].writes))
    return tuple(calls)


def _one_process(role: Role, settings: EvolveSettings) -> Command:
    if role.per not in (None, "job") or role.args:
        key = ("engine",) if role.args else ("per",)
        raise SettingError(key, "a search on endpoints is one process, and takes no arguments")
    program = role.run or (sys.executable, "-P", "-m", "meshwright.workloads.evolve")
    text = document_text(SETTINGS_FORMAT, settings.model_dump(exclude_unset=True))
    return Command((*program, str(role.folder)), "job", files={"settings.json": text})


def _check_models(settings: EvolveSettings) -> None:
    if settings.trains and settings.advisor != "local":
        raise SettingError(
            ("settings", "train"),
            "only a local advisor can be trained",
            remedy="Remove `train`, or remove `advisor` and name the advisor in `model`.",
        )


def _check_search(settings: EvolveSettings) -> None:
    """Refuse settings that cannot work together or that would have no effect."""
    stated, uses_k = settings.model_fields_set, settings.advantage in ("pkpo", "mix")
    for keys, used, need in (
        (("k_steps",), settings.k_end, "`k_end`"),
        (_LEARNING, settings.advisor == "local", "a local advisor"),
        ((*_SAMPLING, "memory_cap"), settings.has_local_model, "a local model"),
        (("k", "estimator", "k_end", "k_steps"), uses_k, "`advantage: pkpo` or `mix`"),
        (("mix", "mix_steps"), settings.advantage == "mix", "`advantage: mix`"),
        (("backtrack_every",), settings.backtrack or not settings.backtrack_every, "`backtrack`"),
        (("crossover",), settings.islands > 1 or not settings.crossover, "a second island"),
    ):
        if not used and (key := min(stated.intersection(keys), default="")):
            raise SettingError(("settings", key), f"{key} has no effect without {need}")
    if settings.trains and settings.islands < 2:
        raise SettingError(
            ("settings", "islands"),
            "training compares samples from different islands, but there is only one island",
            remedy="Set islands to 2 or more, or `train: false`.",
        )
    if not (settings.trains and uses_k):
        return
    for key in ("k", "k_end"):
        k = getattr(settings, key)
        if k is not None and k not in allowed_k(settings.islands, settings.estimator):
            raise SettingError(
                ("settings", key),
                explain_k(settings.islands, k, settings.estimator),
                remedy=f"A group has one sample from each island. Change {key}, or islands.",
            )


def _task(role: Role, settings: EvolveSettings) -> Task | None:
    """Return the task, or None if it is still to be staged."""
    if not settings.task:
        raise SettingError(
            ("settings",),
            "the evolve engine needs a `task`",
            remedy="Name a folder, a KernelBench problem file, or trimul.",
        )
    path = (role.workdir / settings.task).absolute()
    if not role.workdir.is_dir() or (path.is_relative_to(cache_root()) and not path.exists()):
        return None
    return load_task(settings.task, role.workdir, settings.sizes)


def _check_task(task: Task, settings: EvolveSettings) -> None:
    try:
        check_evaluation(task, settings.evaluation)
    except InputError as error:
        raise SettingError(("settings", "evaluation"), error.message) from None
    if task.choices and settings.implementer != "advisor":
        raise SettingError(
            ("settings", "implementer"),
            f"{task.name} is a task of choices, which the advisor makes without an implementer",
        )
    if task.kind != "folder" and settings.target is not None and settings.target <= 1:
        message = f"target is {settings.target:g}, but a kernel starts at a speedup of 1"
        raise SettingError(("settings", "target"), message)


def _task_notes(task: Task) -> list[str]:
    notes = []
    if task.config:
        notes.append(
            f"{task.config} is read for its system message, time-out and cascade; "
            "the models and the search's settings are the recipe's"
        )
    if task.description == NO_DESCRIPTION:
        notes.append(f"{task.name} has no `description` in task.yaml to tell the models the goal")
    return notes


def _pool(role: Role, settings: EvolveSettings) -> str:
    """Return the name of the device pool on which candidates run, or "" for the CPU."""
    if role.pools is None or settings.pool in role.pools:
        return settings.pool
    if settings.pool:
        remedy = nearest(settings.pool, role.pools) if role.pools else "Add it under `pools`."
        raise SettingError(
            ("settings", "pool"), f"there is no pool {settings.pool!r}", remedy=remedy
        )
    if len(role.pools) > 1:
        remedy = f"Set `pool` to one of {', '.join(role.pools)}."
        raise SettingError(("settings",), "candidates could run on several pools", remedy=remedy)
    return role.pools[0] if role.pools else ""


ENGINE = EvolveEngine()
_ENDPOINTS_ONLY = _EndpointsOnly()

"""Where each fact of a user's job comes from, what was assumed, and what was not understood."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from meshwright.engines.importers.entry import JobEntry
from meshwright.engines.importers.importer import Importer
from meshwright.engines.importers.sheet import SettingSheet, SettingSource
from meshwright.engines.reading.facts import JOB
from meshwright.engines.reading.tracing import ReadingTrace
from meshwright.engines.shared.table import training_call
from meshwright.readers.values import Unknown
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.runs.user_jobs.hardware import JobHardware
from meshwright.runs.user_jobs.user_job import UserJob, has_only_limits

_MAY_MATTER = re.compile(
    r"offload|recomput|remat|(gradient|activation).checkpoint|parallel|zero|shard|lora|quant|fp[48]|int[48]|micro.?batch"
    r"|pack|expert|moe|layers|cuda.?graph|freeze|frozen|accumulation.steps|seq.?len|speculat|cpu(?!s.per)"
    r"|kv.heads|head.type|multi.?query|hidden.size"
)
_HARMLESS = re.compile(
    r"eval|val(id|_)|test|log(?!_prob)|save|load|ckpt|wandb|profil|dropout|alpha|coef|target|data(set|_)"
    r"|router|fusion|fused|amax|balanc|workers|timeout|async.tensor|init|modules|wrap|state_dict"
    r"|sync|use_orig|gather|limit|reentrant|bucket|prefetch|threshold|max_(live|reuse)|pin_memory"
    r"|sub_group|overlap|contiguous|scatter|round_robin|partition|dir$|path$|standard|launcher|float8|scan|_kernel|drop.policy|capacity|graph.bs|packing_algorithm|draft|num.steps|filter_fqns|param.group|train.micro.batch.size.per.gpu|warmup|use.lora|ac_option|algorithm$|_order$|_round$|method$|backend$|grouped|deepspeed.activation"
)
_OFF = (None, False, "", "none", "auto", "no", -1, 0)
_DEFAULTED = (
    "dtype",
    "tp",
    "pp",
    "cp",
    "ep",
    "zero",
    "recompute",
    "micro_batch",
    "global_batch",
    "seq_len",
    "samples_per_prompt",
    "prompt_len",
    "response_len",
    "rollout_tp",
)
_SAME_FACT = {"rollout_tp": "actor_generate.tp", "colocated": "actor_generate.first_gpu"}
_SAME_FACT |= {"rollout_gpus": "actor_generate.gpus"}
_LENGTH_FLAGS = {
    "seq_len": "--seq-len",
    "prompt_len": "--prompt-len",
    "response_len": "--response-len",
}


def opaque_words(entry: JobEntry) -> list[Unknown]:
    """Return the unknown words of a command that could hold any flags."""
    return [each for each in entry.command.opaque if not each.unset] if entry.command else []


def cut_off_arguments(entry: JobEntry) -> Iterator[str]:
    """Yield a question for each line that starts with an argument, as after a lost backslash."""
    for command in entry.reading.commands if entry.reading else ():
        if command.program.startswith("--"):
            place = f"{command.file}:{command.line}"
            yield f"{place}: {command.program} begins a command; does the line before lack its \\?"


def with_evidence(
    found: UserJob,
    importer: Importer,
    sheet: SettingSheet,
    trace: ReadingTrace,
    hardware: JobHardware,
    flags: JobFlags,
) -> UserJob:
    """Return the job with its sources, its assumptions and what was not read."""
    main = training_call(found.flow).name
    sources: dict[str, tuple[SettingSource, ...]] = {}
    for slot, names in trace.sources.items():
        name = str(slot) if slot.owner in (JOB, main) else f"{slot.owner}.{slot}"
        sources[name] = sheet.sources_of(names)
    for key, quantity in (("flow", "job.flow"), ("has_reference", "job.without")):
        names = tuple(name for name, slot in trace.consulted.items() if slot.name == quantity)
        sources[key] = sheet.sources_of(name for name in names if "reward_model" not in name)
    sources |= {key: sources.get(other, ()) for key, other in _SAME_FACT.items()}
    sources |= {key: each for key, each in hardware.sources.items() if each}
    sources["model"] = sheet.sources_of(importer.model_sources(sheet))
    flagged = [*flags.options, *(key for pin in flags.all_pins.values() for key in pin.given)]
    given = {"model": "actor" in flags.models, "device": flags.device, "flow": flags.flow}
    given["gpus"] = flags.gpus == found.job.cluster.gpus
    flagged += [key for key, value in given.items() if value]
    sources = {key: each for key, each in sources.items() if each and key not in flagged}
    found = replace(found, sheet=sheet, sources=sources, flagged=tuple(flagged))
    facts = found.read
    open_facts = [
        k for k in _DEFAULTED if facts.get(k) is not None and k not in (*sources, *flagged)
    ]
    assumed = {key: text for key, text in sheet.assumed.items() if key not in flagged}
    stated = {str(slot) for slot, names in trace.sources.items() if names}
    generates = "response_len" in facts
    for key, flag in _LENGTH_FLAGS.items():
        if key in open_facts and key not in stated and generates != (key == "seq_len"):
            assumed[key] = f"No setting gives {key}, so it is taken as {facts[key]}. Give {flag}."
    if generates and has_only_limits(found.job):
        call = found.flow.calls[0]
        assumed["lengths"] = (
            f"Only the limits are known, so prompts are taken to average "
            f"{call.prompt_lengths.mean:,.0f} tokens and responses "
            f"{call.response_lengths.mean:,.0f}. Give --mean-prompt-len and --mean-response-len, "
            "or estimate the job's log."
        )
    defaults = [k for k in open_facts if k not in assumed and not (generates and k == "seq_len")]
    unread = (*_unread_parts(sheet, trace), *_unread_settings(importer, sheet, trace, facts))
    return replace(found, assumed=assumed | _script_notes(sheet), defaults=defaults, unread=unread)


def _script_notes(sheet: SettingSheet) -> dict[str, str]:
    reading, command = sheet.entry.reading, sheet.entry.command
    notes = {}
    if reading and reading.guesses:
        notes["files"] = " ".join(f"{guess}." for guess in reading.guesses)
    empty = dict.fromkeys(
        each.variable for each in (command.opaque if command else ()) if each.unset
    )
    if names := ", ".join(f"${name}" for name in empty if name not in ("", "@", "*")):
        notes["variables"] = f"{names}: not set, and so taken to add no arguments."
    if command and command.condition:
        notes["condition"] = f"The job is taken to start, which depends on {command.condition}."
    return notes


def _unread_parts(sheet: SettingSheet, trace: ReadingTrace) -> Iterator[str]:
    entry = sheet.entry
    for gap in entry.reading.gaps if entry.reading else ():
        yield f"{gap}, which could set any variable"
    for word in opaque_words(entry):
        yield f"{word}, which could add any arguments"
    yield from cut_off_arguments(entry)
    for names in trace.disagreeing:
        if len(sources := sheet.sources_of(names)) > 1:
            first, *others = sources
            yield f"{first.place}: {first.text} disagrees with {others[-1].text}, which was used"


def _is_in_idle_section(sheet: SettingSheet, name: str) -> bool:
    sections = (name[: found.start()] for found in re.finditer(r"\.", name))
    switches = (f"{section}.{word}" for section in sections for word in ("enable", "enabled"))
    return any(sheet.values.get(switch) is False for switch in switches)


def _unread_settings(
    importer: Importer, sheet: SettingSheet, trace: ReadingTrace, facts: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the settings that neither table nor importer knows, and whose names suggest a cost."""
    if sheet.entry.printed:  # A log prints every setting, most of them at their defaults.
        return
    engine = importer.engine
    known = {engine.key(name) for row in engine.table for name in row.names}
    known |= {*trace.consulted, *sheet.used}
    if facts["token_budget"]:  # It takes the place of every micro-batch.
        known |= {name for name in sheet.sources if re.search("micro.batch", name)}
    settled = {id(source) for name in known for source in sheet.sources.get(name, ())}
    for name, sources in sheet.sources.items():
        value = sheet.values.get(name)
        is_on = name in sheet.unknown or (value not in _OFF and (value != 1 or value is True))
        if (
            not (sources and is_on and _MAY_MATTER.search(name.lower()))
            or id(sources[0]) in settled
        ):
            continue
        is_harmless = (
            _HARMLESS.search(name.lower().replace("offload", "")) or "grad_offload" in name
        )
        if not (is_harmless or _is_in_idle_section(sheet, name)):
            settled.add(id(sources[0]))
            yield f"{sources[0].place}: {sources[0].text}"

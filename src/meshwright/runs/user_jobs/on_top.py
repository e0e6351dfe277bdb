"""Putting flags on top of a job whose settings decide its layouts."""

from dataclasses import replace
from typing import Any

from meshwright.base.errors import InputError
from meshwright.engines.importers.sheet import SettingSheet, SettingSource
from meshwright.engines.reading.facts import JOB, JOB_KEYS, Fact, Slot
from meshwright.engines.reading.tracing import ReadingTrace
from meshwright.engines.shared.table import training_call
from meshwright.runs.user_jobs.flags import JobFlags
from meshwright.spec.flow import Call
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Job, Pin
from meshwright.spec.rules import layers_per_chunk

_GPU_COUNTS = ("nodes", "gpus_per_node", "layout.gpus")
_BATCH_COUNTS = {"step_prompts": "minibatches", "micro_batch_pairs": "micro_batch"}
_BATCH_COUNTS |= dict.fromkeys(("step_batch", "micro_batches", "pass_batch"), "global_batch")
_DEGREES = {"tp", "pp", "cp", "gpus"}


def changes_layout(flags: JobFlags) -> bool:
    return bool(flags.all_pins) or "global_batch" in flags.options


def _flagged_pin(flags: JobFlags, call: Call) -> Pin:
    """Return what the flags fix of a call. Those for no call in particular are for the trainers."""
    common = Pin(recompute=flags.options.get("recompute")) | flags.all_pins.get("*", Pin())
    if call.kind == "generate":
        share = flags.options.get("gpu_memory_utilization")
        percent = share and round(100 * share)
        common = Pin(micro_batch=flags.options.get("max_num_seqs"), memory_percent=percent)
    elif call.weights == "reward":
        common = Pin()
    return common.for_kind(call.kind) | flags.all_pins.get(call.name, Pin())


def stand_ins(
    sheet: SettingSheet, trace: ReadingTrace, job: Job, flags: JobFlags
) -> dict[Slot | str, Fact]:
    """Return the flags' values for the settings that the estimate needs and cannot have.

    Raises `InputError` for one that no flag supplies.
    """
    flow = build_flow(job)
    main = training_call(flow)
    needs: list[tuple[Slot, SettingSource, str]] = []
    for quantity, source in sheet.lacking.items():
        section, _, key = quantity.partition(".")
        needs.append(
            (Slot(JOB, key) if section == "call" else Slot(main.name, quantity), source, "")
        )
    for name, slot in trace.consulted.items():
        if name in sheet.unknown:
            needs.append((slot, sheet.unknown[name], ""))
        elif name in trace.invalid and sheet.sources.get(name):
            is_stated = any(quantity.endswith(f".{slot}") for quantity in sheet.facts)
            if not is_stated:
                needs.append((slot, sheet.sources[name][0], trace.invalid[name]))
    found: dict[Slot | str, Fact] = {}
    for slot, source, remedy in needs:
        call = next((call for call in flow.calls if call.name == slot.owner), main)
        flag, value = _flag_for(slot, call, call is main, job, flags)
        if value is None and remedy:
            raise source.error(f"{source.text} cannot be estimated", f"{remedy} Or give {flag}.")
        if value is None:
            raise source.unknown_error(flag or f"{source.setting.key}=VALUE after the job")
        if slot.name not in _BATCH_COUNTS and not slot.name.startswith("job."):
            found[slot] = Fact((value,), (), (flag,))
    return found


def _flag_for(slot: Slot, call: Call, is_main: bool, job: Job, flags: JobFlags) -> tuple[str, Any]:
    """Return the flag that supplies a fact, and its value for the fact if it was given."""
    key = _BATCH_COUNTS.get(slot.name, str(slot))
    if slot.name in _GPU_COUNTS and is_main:
        cluster = job.cluster
        counts = {"nodes": cluster.nodes, "gpus_per_node": min(cluster.gpus, cluster.gpus_per_node)}
        return "--gpus N", counts.get(key, cluster.gpus) if flags.gpus else None
    if slot.name == "job.flow":
        return "--flow FLOW", flags.flow
    if slot.name.startswith("layout.") or key == "micro_batch":
        value = getattr(_flagged_pin(flags, call), key, None)
        return f"--{key.replace('_', '-')}" if is_main else f"--pin {call.name}:{key}=N", value
    if key in JOB_KEYS:
        return JOB_KEYS[key].flag_names[0], flags.options.get(key)
    return "", None


def with_flags(job: Job, flags: JobFlags, *, scales: bool) -> Job:
    """Return the job with the flags' values. Its batch stays, unless a flag changes that too.

    If it `scales`, it was read on its own GPUs, and each call keeps its share of the flag's.
    """
    total = flags.gpus if scales and flags.gpus else job.cluster.gpus
    old_pins = {name: _scaled(pin, name, job.cluster.gpus, total) for name, pin in job.pins.items()}
    job = replace(job, cluster=replace(job.cluster, gpus=total))
    if any(map(flags.options.get, ("regime", "rollout_gpus"))) and _generator(job):
        job, old_pins = _in_regime(job, old_pins, flags)
    options = _options_on_top(job, flags)
    job = replace(flags, options=options).with_options(replace(job, pins=flags.all_pins))
    pins = {
        call.name: _merged(
            old_pins.get(call.name, Pin()), _flagged_pin(flags, call), call, bool(flags.gpus)
        )
        for call in build_flow(job).calls
    }
    gpus = max((pin.first_gpu or 0) + (pin.gpus or 0) for pin in pins.values())
    return replace(job, pins=pins, cluster=replace(job.cluster, gpus=gpus))


def _generator(job: Job) -> Call | None:
    return next((call for call in build_flow(job).calls if call.kind == "generate"), None)


def _options_on_top(job: Job, flags: JobFlags) -> dict[str, Any]:
    """Return the flags' options, and reset those of the job's that they would contradict."""
    options = {name: value for name, value in flags.options.items() if name != "recompute"}
    if "without" in options:
        options["without"] = tuple(dict.fromkeys((*job.without, *options["without"])))
    flagged = options.keys() & {"prompt_len", "response_len", "seq_len"}
    if flagged and (generator := _generator(job)):
        # Two of the three lengths give the third, so the job's own only make up the pair.
        own = {"prompt_len": generator.seq_len - generator.response_len}
        own["response_len"] = generator.response_len
        kept = [name for name in own if name not in flagged][: max(2 - len(flagged), 0)]
        options = dict.fromkeys((*own, "seq_len")) | {name: own[name] for name in kept} | options
    if flags.all_pins.get("*", Pin()).micro_batch:
        options.setdefault("token_budget", 0)
    return options


def _in_regime(job: Job, pins: dict[str, Pin], flags: JobFlags) -> tuple[Job, dict[str, Pin]]:
    """Return the job and its pins with the rollout on the GPUs that the flags' regime gives it."""
    flow, total = build_flow(job), job.cluster.gpus
    generators = [call.name for call in flow.calls if call.kind == "generate"]
    is_apart = bool(pins[generators[0]].first_gpu)
    regime = flags.options.get("regime") or (flow.regime if is_apart else None) or "split"
    usual = pins[generators[0]].gpus if is_apart else total // 2
    apart = 0 if regime == "colocated" else flags.options.get("rollout_gpus") or usual or 1
    placed = {}
    for name, pin in pins.items():
        first_gpu, gpus = (
            (total - apart, apart) if apart and name in generators else (0, total - apart)
        )
        placed[name] = _on_gpus(pin, name, first_gpu, gpus)
    if regime != flow.regime:
        name = flow.name.removeprefix("async-")
        job = replace(job, flow=name, regime=regime, staleness=None, partial_rollout=None)
    return job, placed


def _scaled(pin: Pin, name: str, before: int, after: int) -> Pin:
    """Return a call's pin on a cluster of another size, of which it keeps its share."""
    if before == after:
        return pin
    first_gpu, gpus = ((size or 0) * after // before for size in (pin.first_gpu, pin.gpus))
    return _on_gpus(pin, name, first_gpu, gpus)


def _on_gpus(pin: Pin, name: str, first_gpu: int, gpus: int) -> Pin:
    if gpus < 1 or gpus % pin.replica_gpus:
        message = f"{name} would get {max(gpus, 0)} GPUs, and its replicas take {pin.replica_gpus}"
        raise InputError(message, remedy="Give other GPUs, or change the job's own settings.")
    return replace(pin, gpus=gpus, first_gpu=first_gpu, dp=gpus // pin.replica_gpus)


def _merged(pin: Pin, flagged: Pin, call: Call, keeps_gpus: bool) -> Pin:
    """Return a pin under the flags, without the keys that then have no meaning."""
    pin |= flagged
    if flagged.dp and not (
        flagged.gpus or (keeps_gpus and flagged.dp * pin.replica_gpus < (pin.gpus or 0))
    ):
        pin = replace(pin, gpus=flagged.dp * pin.replica_gpus)
    elif flagged.given.keys() & _DEGREES and not flagged.dp:
        pin = replace(pin, dp=max((pin.gpus or 1) // pin.replica_gpus, 1))
    if call.kind != "train":
        return pin
    if pin.pp == 1 and not flagged.vpp:
        pin = replace(pin, vpp=1)
    ranks, group = (pin.dp or 1) * (pin.cp or 1), pin.fsdp_group or 0
    if not flagged.fsdp_group and (group >= ranks or not pin.zero):
        pin = replace(pin, fsdp_group=0)
    covers_all = (pin.recompute_layers or 0) > layers_per_chunk(call, pin)
    if not flagged.recompute_layers and (pin.recompute != "full" or covers_all):
        pin = replace(pin, recompute_layers=0)
    return pin

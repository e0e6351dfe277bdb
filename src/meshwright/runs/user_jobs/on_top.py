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
    is_trainer = call.kind != "generate" and call.weights != "reward"
    return (common.for_kind(call.kind) if is_trainer else Pin()) | flags.all_pins.get(
        call.name, Pin()
    )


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
            needs += [] if is_stated else [(slot, sheet.sources[name][0], trace.invalid[name])]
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


def with_flags(job: Job, flags: JobFlags, own_gpus: int) -> Job:
    """Return the job with the flags' values. Its batch stays, unless a flag changes that too."""
    options = dict(flags.options)
    options.pop("recompute", None)
    if "without" in options:
        options["without"] = tuple(dict.fromkeys((*job.without, *options["without"])))
    generates = any(call.kind == "generate" for call in build_flow(job).calls)
    if generates and "seq_len" not in options:
        options["seq_len"] = None  # It follows from the two lengths.
        options.setdefault("prompt_len", job.batch.prompt_len or _prompt_len(job))
    if flags.all_pins.get("*", Pin()).micro_batch:
        options.setdefault("token_budget", 0)
    old_pins = job.pins
    job = replace(flags, options=options).with_options(replace(job, pins=flags.all_pins))
    pins = {}
    for call in build_flow(job).calls:
        pin = old_pins.get(call.name, Pin())
        if flags.gpus and own_gpus and flags.gpus != job.cluster.gpus:
            pin = _scaled(pin, call, job.cluster.gpus, flags.gpus)
        pins[call.name] = _merged(pin, _flagged_pin(flags, call), call, bool(flags.gpus))
    gpus = max((pin.first_gpu or 0) + (pin.gpus or 0) for pin in pins.values())
    return replace(job, pins=pins, cluster=replace(job.cluster, gpus=gpus))


def _prompt_len(job: Job) -> int:
    call = build_flow(job).calls[0]
    return call.seq_len - call.response_len


def _scaled(pin: Pin, call: Call, before: int, after: int) -> Pin:
    """Return a call's pin on a cluster of another size, of which it keeps its share."""
    gpus, rest = divmod((pin.gpus or before) * after, before)
    if rest or gpus % pin.replica_gpus:
        message = (
            f"{call.name} has {pin.gpus} of the job's {before} GPUs, in replicas of "
            f"{pin.replica_gpus}, and cannot have that share of {after}"
        )
        raise InputError(message, remedy="Give another --gpus, or change the job's own settings.")
    first_gpu = (pin.first_gpu or 0) * after // before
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

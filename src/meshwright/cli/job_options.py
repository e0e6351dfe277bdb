"""The flags that describe a job, alone or on top of a recipe."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_origin

import click

from meshwright.base.errors import InputError, unknown
from meshwright.base.units import MIB, parse_bytes
from meshwright.engines import engine_names, find_engine
from meshwright.spec.catalogue import model_names
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import JobError, Option, options_of
from meshwright.spec.devices import DEFAULT_DEVICE, DEVICES, find_device
from meshwright.spec.flows import FLOWS
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.options import JobOptions
from meshwright.spec.profile import load_profile

if TYPE_CHECKING:
    from meshwright.runs.planning import Request
    from meshwright.runs.user_jobs.flags import JobFlags

Command = TypeVar("Command", bound=Callable[..., Any])

COUNT = click.IntRange(1, 10**9)
_METAVARS = {int: "N", float: "X", str: "TEXT"}
JOB_SECTIONS = {
    "The job": "--model --flow --engine --job --lora-rank --qlora --mtp-layers --optimizer",
    "The cluster": "--device --gpus --gpus-per-node --network-gbps --host-memory --profile",
    "Batch and lengths": "--global-batch --seq-len --mean-seq-len --packing --token-budget",
    "Parallel layout (what you leave out is chosen for you)": "--dp --tp --pp --vpp --cp --ep "
    "--zero --fsdp-group --sharding --micro-batch --pin",
    "Saving memory": "--recompute --recompute-layers --recompute-modules --fused-loss "
    "--offload-optimizer --offload-parameters --offload-activations --expandable-segments "
    "--headroom",
    "Precision": "--dtype --grad-dtype --optimizer-dtype --fp8-recipe --fp8-param-gather",
    "Kernels and communication": "--compile --training-graphs --tp-overlap --dp-overlap "
    "--ep-overlap --dispatcher --expert-imbalance",
    "RL: prompts and responses": "--samples-per-prompt --prompt-len --response-len "
    "--mean-prompt-len --mean-response-len --prompt-quantiles --response-quantiles --lengths-from "
    "--oversample --turns --tool-s --reward-s",
    "RL: the step": "--regime --rollout-gpus --staleness --partial-rollout --minibatches --without "
    "--recompute-logprobs --logprob-micro-batch --offload --offload-trainer --frozen-dtype",
    "RL: generation": "--rollout --gpu-memory-utilization --memory-percent --max-num-seqs "
    "--max-num-batched-tokens --rollout-dtype --kv-cache-dtype --cuda-graphs --prefix-caching",
}


class Real(click.FloatRange):
    """A range of numbers that also refuses NaN, which click would accept."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail("it is not a number", param, ctx) if isnan(number) else number


def _size_bytes(text: str) -> int:
    size = parse_bytes(text)
    if not MIB <= size <= 2**50:
        raise ValueError(f"{text} is not between 1MiB and 1024TiB; give a unit, as in 512GB")
    return size


def _completing(names: Callable[[], Iterable[str]]) -> dict[str, Any]:
    return {"shell_complete": lambda _, __, begun: [n for n in names() if n.startswith(begun)]}


def declared_flags(options: Iterable[Option]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the flags of declared options."""

    def decorate(command: Command) -> Command:
        for option in reversed([each for each in options if each.flag_names]):
            command = _flag(option)(command)
        return command

    return decorate


def _flag(option: Option) -> Callable[[Command], Command]:
    def checked(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
        try:
            option.check(value)
        except JobError as error:
            raise click.BadParameter(f"{error.message}. {error.remedy}") from None
        return value

    names, how = option.flag_names, dict[str, Any](multiple=get_origin(option.type) is tuple)
    if option.value_type is bool:
        names = [f"{name}/--no-{name.removeprefix('--')}" for name in names]
        how["default"] = None
    elif option.choices:
        how["type"] = click.Choice(option.choices, case_sensitive=False)
    else:
        how |= {"type": option.value_type, "metavar": _METAVARS[option.value_type]}
    return click.option(*names, option.name, help=_help(option), callback=checked, **how)


def _help(option: Option) -> str:
    """Return an option's help with its default, and with flags in place of other options' keys."""
    text = re.sub(r"`(\w+_\w+|dtype)`", lambda key: f"--{key[1].replace('_', '-')}", option.help)
    if "default" in text or option.default is None:
        return text
    if option.value_type is bool:
        return f"{text} By default {'on' if option.default else 'off'}."
    if isinstance(option.default, float):
        return f"{text} By default {option.default:g}."
    return f"{text} By default {option.default or 'none'}."


def given_options(owner: type, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the values of those of a class's options whose flags were given."""
    values = {each.name: flags.get(each.name) for each in options_of(owner)}
    return {name: value for name, value in values.items() if value not in (None, ())}


_OPTIONS = (
    click.argument("recipe", required=False, metavar="[JOB]", type=click.Path(path_type=Path)),
    click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]..."),
    click.option(
        "--model",
        multiple=True,
        metavar="[NAME=]MODEL",
        help="A built-in name such as llama-3-8b, a Hugging Face id, or a folder. In RL, repeat "
        "it as critic=MODEL for a model that differs.",
        **_completing(model_names),
    ),
    click.option(
        "--flow",
        metavar="FLOW",
        help=f"What the job does: {', '.join(FLOWS)}. By default the engine's usual one, or "
        "train, which is pretraining.",
        **_completing(FLOWS.keys),
    ),
    click.option(
        "--device",
        metavar="DEVICE",
        help=f"A GPU's name such as a100, a file that describes one, or KEY=VALUE,... as in "
        f"base=l40s,memory_gib=32. By default {DEFAULT_DEVICE}.",
        **_completing(DEVICES.keys),
    ),
    click.option(
        "--gpus-per-node",
        type=COUNT,
        metavar="N",
        help="GPUs in a node. By default the device's usual number.",
    ),
    click.option(
        "--network-gbps",
        type=Real(0.001, 10**6),
        metavar="X",
        help="The network between nodes, in Gbit/s per node and direction. By default the "
        "device's usual network.",
    ),
    click.option(
        "--host-memory",
        type=_size_bytes,
        metavar="SIZE",
        help="A node's host memory, as 1.5TB, which limits offloading. By default three times its "
        "GPUs' memory, and at most 256 GiB for each.",
    ),
    click.option(
        "--engine",
        metavar="ENGINE",
        help="The framework that will run the job, such as megatron, trl or verl. Only what it "
        "can run is considered, and its settings are shown. By default none.",
        **_completing(engine_names),
    ),
    click.option(
        "--profile",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Correct the predictions with a profile from `mw calibrate`.",
    ),
    declared_flags([*options_of(Batch), *options_of(JobOptions)]),
    click.option(
        "--lengths-from",
        metavar="LOG",
        help="Take the lengths of prompts and responses from an RL job's log, a run, or a file "
        "that lists responses' lengths.",
    ),
    click.option(
        "--pin",
        multiple=True,
        metavar="[CALL:]KEY=VALUE,...",
        help="Fix keys of the layout, as in tp=8. In RL, name one stage of the step, as in "
        "actor_train:gpus=64,tp=8.",
    ),
)


def job_options(command: Command) -> Command:
    """Add the options that `read_request` takes. The command adds its own `--gpus`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def job_flags(flags: dict[str, Any], gpus: int | None = None) -> "JobFlags":
    """Return what the options of `job_options` say on top of a job."""
    from meshwright.runs.user_jobs.flags import JobFlags

    options = given_options(Batch, flags) | given_options(JobOptions, flags)
    if flags["lengths_from"]:
        options = _logged_lengths(flags["lengths_from"]) | options
    return JobFlags(
        models=_models(flags["model"]),
        device=flags["device"],
        gpus=gpus,
        gpus_per_node=flags["gpus_per_node"],
        network_gbps=flags["network_gbps"],
        host_memory_bytes=flags["host_memory"],
        engine=(flags["engine"] or "").lower(),
        flow=flags["flow"],
        profile=flags["profile"] and load_profile(flags["profile"]),
        options=options,
        pins=_pins(flags["pin"]),
        overrides=flags["overrides"],
    )


def _logged_lengths(source: str) -> dict[str, int | str]:
    from meshwright.measure.logged_lengths import logged_lengths, summarised_lengths
    from meshwright.report.load import load_report

    if (path := Path(source)).is_file():
        return logged_lengths(path)
    return summarised_lengths(load_report(source).summary, path)


def read_request(flags: dict[str, Any], gpus: int | None = None) -> "Request":
    """Return the job that the flags describe by themselves."""
    from meshwright.runs.planning import Request
    from meshwright.spec.regimes import usual_flow

    on_top = job_flags(flags, gpus)
    model = on_top.model("actor")
    if model is None:
        raise InputError("no model is named", remedy="Give a job, or --model llama-3-8b.")
    device = on_top.stated_device() or find_device(DEFAULT_DEVICE)
    node = on_top.gpus_per_node or device.gpus_per_node
    flows = find_engine(on_top.engine).flows if on_top.engine else ()
    flow = usual_flow(flows, on_top.options.get("regime"), on_top.options.get("staleness"))
    job = Job(model, Cluster(device, node, node), flow)
    others = {role: value for role, value in on_top.models.items() if role != "actor"}
    return replace(on_top, models=others, device=device).on_request(Request(job))


def _models(texts: tuple[str, ...]) -> dict[str, str]:
    models: dict[str, str] = {}
    for text in texts:
        name, equals, model = text.partition("=")
        if not (equals and name.isidentifier()) or Path(text).exists():
            name, model = "actor", text
        if models.setdefault(name, model) != model:
            raise InputError(
                f"both {models[name]} and {model} are given as the {name}",
                remedy="Say what each other model is for, as in --model critic=llama-3-8b.",
            )
    return models


def _pins(texts: tuple[str, ...]) -> dict[str, Pin]:
    pins: dict[str, Pin] = {}
    keys = {option.name: option for option in options_of(Pin)}
    for text in texts:
        call, _, pairs = text.rpartition(":")
        values: dict[str, Any] = {}
        for pair in pairs.split(","):
            key, _, value = (part.strip() for part in pair.partition("="))
            if (key := key.lower().replace("-", "_")) not in keys:
                raise unknown("key of a pin", key, keys)
            if not keys[key].choices and not (value.isdecimal() and len(value) < 10):
                raise InputError(f"--pin {text}: {key} is {value!r}", remedy="Give a whole number.")
            values[key] = value.lower() if keys[key].choices else int(value)
        pins[call or "*"] = pins.get(call or "*", Pin()) | Pin(**values)
    return pins

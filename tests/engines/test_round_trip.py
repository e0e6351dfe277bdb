"""An export, read back, gives the job and the layouts that were planned, and the same estimate.

The engines, the options and the keys of a layout are found by their declarations. So an option
that is priced and accepted, but that no setting switches on, fails here as soon as it exists.
"""

import random
from dataclasses import replace

import pytest
from engines.cases import EXPORTERS, by_hand, job
from engines.varied import varied_plan

from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.engines import BUILT_IN, find_engine
from meshwright.engines.exporter import Exporter
from meshwright.engines.shared.table import default, maps
from meshwright.spec.declaration import options_of
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import Layout
from meshwright.spec.options import JobOptions

PLANS = 30
# What an engine has no setting for, so that the export's notes leave it to the user.
IN_NOTES = {
    "deepspeed": {"seq_len", "lora_rank", "recompute"},
    "torchtitan": {"dtype"},  # In fp8, which a config function switches on.
    "trainer": {"seq_len", "lora_rank"},
    "trl": {"prompt_len"},
    "slime": {"rollout_dtype"},  # It is that of the checkpoint.
    "realhf": {"flow", "without", "dtype", "offload", "recompute", "micro_batch", *vars(Batch())},
}


def without_settings(engine, planned):
    """Return the planned job with all that the engine's settings have to state taken out."""
    kept = {*IN_NOTES.get(engine.name, ()), *getattr(engine, "script_options", ())}
    kept |= {option.name for option in options_of(JobOptions) if not option.exported}
    kept |= {name for name in vars(Batch()) if name.startswith("mean_")}
    if "prompt_len" in kept and planned.flow == "grpo":
        flow = build_flow(planned)
        length = flow.calls[0].seq_len - flow.calls[0].response_len
        planned = replace(planned, batch=replace(planned.batch, prompt_len=length))
    if engine.regimes:
        kept -= {"regime"}
    return Job(
        planned.model,
        planned.cluster,
        planned.flow if "flow" in kept else engine.flows[0],
        planned.models,
        Batch(**{name: value for name, value in vars(planned.batch).items() if name in kept}),
        **{o.name: getattr(planned, o.name) for o in options_of(JobOptions) if o.name in kept},
    )


def has_no_setting_of_its_own(name, call, key, layout):
    """Return whether the engine gives a call this key from another call, or ignores it."""
    if key == "micro_batch":
        # One limit serves both of a model's passes, or both kinds of request to a server.
        shared = ("critic_score", "greedy_generate", "greedy_score")
        one_size = name not in ("verl", "areal") and call.kind != "train"
        return call.name in shared or (one_size and (call.kind == "inference" or name == "trl"))
    # With no replicas to shard over, ZeRO's stages are the same settings.
    replicas = layout.dp // layout.ep if name == "maxtext" else layout.dp
    return key == "zero" and name in ("maxtext", "torchtitan") and replicas == 1


def costs(engine, flow, cluster, call, layout):
    framework = engine.space(flow, cluster).framework
    found = estimate(call, cluster, Layouts.of([layout]), framework=framework)
    return float(found.time_s[0]), float(found.reserved_bytes[0])


def assert_round_trip(engine, planned, plan):
    export = engine.export(plan)
    program = engine.program(plan.flow) if isinstance(engine, Exporter) else ()
    read = engine.read((*program, *export.args), export.files, without_settings(engine, planned))
    flow = build_flow(read)
    assert [call.name for call in flow.calls] == [call.name for call in plan.flow.calls]
    assert (flow.prompts, flow.asynchronous) == (plan.flow.prompts, plan.flow.asynchronous)
    assert plan.flow.regime in (None, flow.regime)
    for call, wanted in zip(flow.calls, plan.flow.calls, strict=True):
        pin, placement = read.pin(call), plan.calls[call.name]
        unstated = {
            key: value
            for key, value in vars(placement.layout).items()
            if key in IN_NOTES.get(engine.name, ())
            or has_no_setting_of_its_own(engine.name, call, key, placement.layout)
        }
        layout = replace(pin.layout_on(pin.gpus), **unstated)
        assert (pin.first_gpu, layout) == (placement.first_gpu, placement.layout), call.name
        for key in ("model", "global_batch", "seq_len", "minibatches", "dtype", "lora_rank"):
            assert getattr(call, key) == getattr(wanted, key), (call.name, key)
        differing = {k: (v, vars(call)[k]) for k, v in vars(wanted).items() if v != vars(call)[k]}
        before = costs(engine, plan.flow, plan.cluster, wanted, layout)
        assert costs(engine, flow, plan.cluster, call, layout) == before, (layout, differing)


def test_every_engine_with_an_export_is_covered():
    assert {name for name in BUILT_IN if find_engine(name).version} == set(EXPORTERS)


@pytest.mark.parametrize("name", EXPORTERS)
def test_an_export_reads_back_as_its_plan(name):
    for seed in range(PLANS):
        assert_round_trip(find_engine(name), *varied_plan(name, random.Random(seed)))


def test_an_option_that_is_priced_and_not_switched_on_is_caught():
    class Acme(Exporter):
        name, flows, framework = "acme", ("train",), "fsdp"
        table = (
            maps("zero", "layout.zero"),
            maps("batch", "step_batch"),
            maps("length", "call.seq_len"),
            maps("chunked", "call.fused_loss"),
        )

    class Forgetful(Acme):
        table = (*Acme.table[:-1], maps("chunked", "call.fused_loss", when="pipelined"))

    class Boastful(Acme):
        table = (*Acme.table[:-1], default("chunked", False))
        options = frozenset({"dtype", "fused_loss"})

    planned = job(fused_loss=True, dtype="bf16")
    plan = replace(
        by_hand("deepspeed", job(), {"*": Layout(dp=8, zero=3)}), flow=build_flow(planned)
    )
    assert_round_trip(Acme(), planned, plan)
    for engine in (Forgetful(), Boastful()):
        with pytest.raises(AssertionError, match="fused_loss"):
            assert_round_trip(engine, planned, plan)


@pytest.mark.parametrize(
    ("name", "words", "layout", "batch"),
    [
        (
            "megatron",
            "--tensor-model-parallel-size 2 --micro-batch-size 4 --seq-length 512 --bf16",
            Layout(dp=8, tp=2, micro_batch=4),
            32,
        ),
        (
            "maxtext",
            "ici_tensor_parallelism=2",
            Layout(8, 2, zero=3, micro_batch=24, recompute="full"),
            192,
        ),
        (
            "torchtitan",
            "--parallelism.tensor-parallel-degree=4 --training.local-batch-size 2",
            Layout(dp=4, tp=4, zero=3, micro_batch=2, recompute="selective"),
            8,
        ),
    ],
)
def test_what_a_script_leaves_out_is_the_engines_default(name, words, layout, batch):
    read = find_engine(name).read(words.split(), {}, job(gpus=16))
    [call] = build_flow(read).calls
    assert (read.pin(call).layout_on(16), call.global_batch) == (layout, batch)

"""An export, pasted into a script, is recognised and read by `read_job` as the job planned."""

import random
import shlex
from dataclasses import replace

import pytest
from engines.test_round_trip import IN_NOTES, has_no_setting_of_its_own
from engines.varied import varied_plan

from meshwright import read_job
from meshwright.cost.estimate import estimate
from meshwright.cost.layouts import Layouts
from meshwright.engines import find_engine
from meshwright.engines.importers.entry import IMPORTED_ENGINES
from meshwright.spec.declaration import options_of
from meshwright.spec.options import JobOptions

PLANS = 6


def as_script(engine, plan, folder):
    export = engine.export(plan, folder=folder)
    export.write(folder)
    program = engine.program(plan.flow) or ("python3", "train.py")
    variables = [f"export {name}={shlex.quote(value)}" for name, value in export.env.items()]
    (folder / "job.sh").write_text("\n".join([*variables, shlex.join([*program, *export.args])]))
    return folder / "job.sh"


def left_to_the_user(engine, planned, plan):
    """Return the facts that the engine has no setting for."""
    calls = plan.flow.calls
    main = next(call for call in calls if call.kind == "train")
    names = {*IN_NOTES.get(engine.name, ()), *engine.script_options}
    names |= {option.name for option in options_of(JobOptions) if not option.exported}
    names |= {"fused_loss"} if engine.name == "torchtitan" else set()  # A config function's.
    names -= {"regime", "rollout_gpus"}
    names -= {"expandable_segments"} if engine.name == "megatron" else set()
    facts = {name: getattr(planned, name, None) for name in names}
    facts |= {name: value for name, value in vars(planned.batch).items() if "mean_" in name}
    facts |= {"seq_len": main.seq_len} if "seq_len" in names else {}
    facts |= {"flow": "train"} if engine.name == "trainer" and plan.flow.name == "train" else {}
    if "prompt_len" in names and main.response_len:
        facts["prompt_len"] = main.seq_len - main.response_len
    return facts


@pytest.mark.parametrize("name", IMPORTED_ENGINES)
def test_an_export_in_a_script_is_read_as_its_plan(name, tmp_path):
    engine = find_engine(name)
    for seed in range(PLANS):
        planned, plan = varied_plan(name, random.Random(seed))
        cluster, folder = plan.cluster, tmp_path / str(seed)
        folder.mkdir()
        found = read_job(
            as_script(engine, plan, folder),
            models={call.weights: call.model for call in plan.flow.calls},
            device=cluster.device,
            gpus=max(placement.span.stop for placement in plan.calls.values()),
            gpus_per_node=cluster.gpus_per_node,
            env={},
            **left_to_the_user(engine, planned, plan),
        )
        assert (found.engine, found.fault) == (name, None), seed
        assert [call.name for call in found.flow.calls] == [c.name for c in plan.flow.calls], seed
        framework = engine.space(plan.flow, cluster).framework
        assert found.request.space.framework == framework, seed
        for call, wanted in zip(found.flow.calls, plan.flow.calls, strict=True):
            layout = plan.calls[call.name].layout
            keys = (k for k in vars(layout) if has_no_setting_of_its_own(name, call, k, layout))
            read = replace(found.layouts[call.name], **{key: getattr(layout, key) for key in keys})
            assert read == layout, (seed, call.name)
            one = Layouts.of([layout])
            ours = estimate(call, cluster, one, framework=framework, switches=found.switches)
            theirs = estimate(wanted, cluster, one, framework=framework)
            differing = {
                k: (v, vars(call)[k]) for k, v in vars(wanted).items() if v != vars(call)[k]
            }
            costs = [(each.time_s[0], each.reserved_bytes[0]) for each in (ours, theirs)]
            assert costs[0] == costs[1], (seed, call.name, differing, found.switches)

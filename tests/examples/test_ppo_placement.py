import json

import pytest
from examples.using import call, document, log, rehearsal, role, run, steps

RECIPE = "examples/ppo-placement.yaml"


def test_the_plan_is_proved_best_and_reaches_verl_on_ray(home):
    rehearsed = rehearsal("ppo-placement")
    plan, verl = rehearsed["plan"], role(rehearsed, "ppo")
    assert plan["optimal"] and len(plan["calls"]) == 6
    assert (verl["ray"], verl["gpus"]) == (True, 128)
    tp = plan["calls"]["actor_generate"]["tp"]
    assert f"actor_rollout_ref.rollout.tensor_model_parallel_size={tp}" in verl["argv"]


def test_the_allocation_list_is_the_stored_plan(home):
    plan = document(f"plan {RECIPE} --engine realhf --out plan.json")
    assert call("plan --load plan.json --export placement")[0] == 0
    rows = json.loads((home / "placement/allocations.json").read_text())
    row = next(row for row in rows if row["rpc"] == "actor_train")
    wanted = plan["calls"]["actor_train"]
    mapping = [used for node in row["device_mesh"]["mapping"] for used in node]
    assert len(rows) == 6 and mapping.index(1) == wanted["first_gpu"]
    assert sum(mapping) == wanted["dp"] * wanted["tp"] * wanted["pp"]
    assert row["parallel"]["use_sequence_parallel"] == (wanted["tp"] > 1)


@pytest.mark.slow
def test_the_small_one_executes_its_placement_and_learns(home, loopback):
    run_dir, _ = run(loopback, "small/ppo-placement")
    found = steps(log(run_dir, "rl.0"))
    planned = json.loads((run_dir / "plan.json").read_text())["calls"]
    assert found[-1]["calls"].keys() == planned.keys() and len(planned) == 5
    assert found[-1]["reward"] > found[0]["reward"] + 0.3

"""Put exports before an engine's own validation, in the Python that has the engine."""

import json
import os
import subprocess
from pathlib import Path

from engines.cases import assert_conveyed

from meshwright.engines import find_engine


def ask(python, name, plans, settings, folder, spoil=lambda case: case):
    """Return, for each plan, what the engine understood or why it refused."""
    cases = [
        spoil(
            find_engine(plan.engine).export(plan, settings(plan)).as_json()
            | {
                "gpus": max(placement.span.stop for placement in plan.calls.values()),
                "gpus_per_node": plan.cluster.gpus_per_node,
                "program": find_engine(plan.engine).program(plan.flow),
                "layers": plan.flow.calls[0].model.layers,
            }
        )
        for plan in plans
    ]
    questions, answers = folder / "cases.json", folder / "answers.json"
    questions.write_text(json.dumps(cases))
    done = subprocess.run(
        [
            python,
            Path(__file__).parent / "real" / f"ask_{name.replace('-', '_')}.py",
            questions,
            answers,
        ],
        env=os.environ
        | {"DS_ACCELERATOR": "cpu", "DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(answers.read_text())


def assert_accepted(plans, answers):
    for plan, answer in zip(plans, answers, strict=True):
        assert "refused" not in answer, f"{plan.calls}\n{answer['refused']}"
        assert_conveyed(answer["understood"], plan)

"""What `mw run` says once a job has ended: its main figures, advice after an OOM, and its gate."""

from typing import Any

from meshwright.base.errors import MeshwrightError
from meshwright.base.files import write_atomic
from meshwright.base.rundir import RunDir
from meshwright.runs.progress import record_of


def finish_run(run: RunDir) -> tuple[str, bool, dict[str, Any]]:
    """Return the text to print, whether the gate passed, and what to add to the JSON."""
    recipe = record_of(run)["recipe"]
    if not (run.plan.exists() or recipe.get("gate") or recipe.get("log")):
        return "", True, {}  # Spare a plain command the imports.
    from meshwright.report import gating
    from meshwright.report.load import load_report
    from meshwright.report.run_text import brief

    try:
        gate = gating.recipe_gate(run)
        report = load_report(run, which=gate and gate[2])
        if gate is None:
            return brief(report), True, {}
        verdict = gating.gate_report(report, gate[0], gate[1], dialect=report.stated)
    except MeshwrightError as error:
        return f"error: {error}", not recipe.get("gate"), {}
    write_atomic(run.path / "gate.xml", gating.verdict_junit(verdict))
    write_atomic(run.path / "gate.md", gating.verdict_markdown(verdict))
    text = "\n".join(filter(None, [brief(report), gating.verdict_text(verdict)]))
    return text, verdict.passed, {"gate": gating.verdict_json(verdict)}

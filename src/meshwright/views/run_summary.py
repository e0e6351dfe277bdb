"""What `mw run` prints once a job has ended: its main figures, advice, and its gate's verdict."""

from typing import Any

from meshwright.base.errors import MeshwrightError
from meshwright.base.rundir import RunDir
from meshwright.engines import SEARCH_ENGINES
from meshwright.runs.progress import record_of


def finish_run(run: RunDir) -> tuple[str, bool, dict[str, Any]]:
    """Return the text to print, whether the gate passed, and what to add to the JSON."""
    recipe = record_of(run)["recipe"]
    if recipe.get("gate") and run.remote.exists():
        from meshwright.remote.mirror import finish_remotely

        text, passed, extra = finish_remotely(run)
        return text, passed, extra
    engines = {role.get("engine") for role in (recipe.get("roles") or {}).values() if role}
    searches = engines.intersection(SEARCH_ENGINES)
    if not (run.plan.exists() or searches or recipe.get("gate") or recipe.get("log")):
        return "", True, {}  # A plain command has no figures, so skip the slow imports.
    from meshwright.report.gating import gate_run
    from meshwright.report.load import load_report
    from meshwright.views import gate_text
    from meshwright.views.run_text import brief
    from meshwright.views.search_report import search_text

    try:
        figures = search_text(run) or brief(load_report(run))
        verdict = gate_run(run)
    except MeshwrightError as error:
        return f"error: {error}", not recipe.get("gate"), {}
    if verdict is None:
        return figures, True, {}
    gate_text.store_verdict(run, verdict)
    text = "\n".join(filter(None, [figures, gate_text.verdict_text(verdict)]))
    return text, verdict.passed, {"gate": gate_text.verdict_json(verdict)}

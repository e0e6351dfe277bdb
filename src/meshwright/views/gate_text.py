"""A gate's verdict as text, JSON, Markdown and JUnit XML."""

from dataclasses import asdict
from typing import Any

from meshwright.base.files import write_atomic
from meshwright.base.rundir import RunDir
from meshwright.measure.gate import GateResult
from meshwright.measure.text import plain
from meshwright.views.table import Table, markdown_text


def store_verdict(run: RunDir, verdict: GateResult) -> None:
    """Leave the verdict in the run's directory, where a CI system can collect it."""
    write_atomic(run.path / "gate.xml", verdict_junit(verdict))
    write_atomic(run.path / "gate.md", verdict_markdown(verdict))


def checks_table(verdict: GateResult) -> Table:
    rows = [
        (each.name, "pass" if each.passed else "FAIL", each.run, each.baseline, each.detail[:160])
        for each in verdict.checks
    ]
    return Table(("check", "result", "run", "baseline", "detail"), rows)


def _headline(verdict: GateResult) -> str:
    outcome = "passed" if verdict.passed else "failed"
    return f"Gate {outcome}: {verdict.run} against {verdict.baseline}"


def verdict_text(verdict: GateResult) -> str:
    lines = [plain(_headline(verdict)), checks_table(verdict).text(), *map(plain, verdict.notes)]
    return "\n".join(lines)


def verdict_json(verdict: GateResult) -> dict[str, Any]:
    return {"passed": verdict.passed, **asdict(verdict)}


def verdict_markdown(verdict: GateResult) -> str:
    parts = [f"### {markdown_text(_headline(verdict))}", checks_table(verdict).markdown()]
    return "\n\n".join([*parts, *map(markdown_text, verdict.notes)]) + "\n"


def verdict_junit(verdict: GateResult) -> str:
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    def clean(text: str) -> str:
        return "".join(c for c in plain(text) if c.isprintable())

    root, name = Element("testsuites"), clean(verdict.run)
    tests, failures = len(verdict.checks), sum(not check.passed for check in verdict.checks)
    suite = SubElement(root, "testsuite", tests=str(tests), failures=str(failures), name=name)
    for check in verdict.checks:
        case = SubElement(suite, "testcase", name=check.name, classname=name)
        message = clean(f"{check.run} against {check.baseline}: {check.detail}")
        if check.passed:
            SubElement(case, "system-out").text = message
        else:
            SubElement(case, "failure", message=message).text = message
    SubElement(suite, "system-out").text = "\n".join(map(clean, verdict.notes))
    indent(root)
    return str(tostring(root, "utf-8", xml_declaration=True), "utf-8") + "\n"

"""job.sh: directives, the site's set-up, and the start of the driver. No user argument is in it."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from meshwright.agent import agent_command
from meshwright.agent.results import FORMAT
from meshwright.base.launch import Launch
from meshwright.base.private import ENVIRONMENT, FILES
from meshwright.base.rundir import SubmissionDir
from meshwright.base.secrets import with_credentials


def quote(word: object) -> str:
    """Quote a word for bash on one line, since schedulers look for directives line by line."""
    text = str(word)
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def quote_words(words: Iterable[object]) -> str:
    return " ".join(map(quote, words))


def job_script(
    launch: Launch,
    place: SubmissionDir,
    directives: Sequence[str],
    private: Path | None,
    *,
    sources_environment: bool = False,
    first_lines: Sequence[str] = (),
    python: str = sys.executable,
    module: str = "meshwright.backends.driver",
) -> str:
    """Return job.sh. After the site's set-up, it has `python` run `module` on the submission."""
    target = launch.target
    lines = [
        "#!/bin/bash",
        *directives,
        "",
        f"exec >>{quote(place.run.job_log)} 2>&1",
        *first_lines,
    ]
    # Set-up lines may need a proxy's or an index's password, and may print it.
    redacted = bool((target.modules or target.setup) and with_credentials(os.environ))
    if target.modules:
        lines.append("type module >/dev/null 2>&1 || . /etc/profile")
    if target.modules or target.setup:
        lines += _on_early_end(
            launch, place, private, python, queued=bool(directives), redacted=redacted
        )
    if private and sources_environment:
        lines.append(f". {quote(private / ENVIRONMENT)}")
    if redacted:
        lines += _redact_output(python)
    lines += [f"module load {quote_words(name.split())} || exit" for name in target.modules]
    if target.setup:
        setup = [f"cd {quote(launch.cwd)}", "set -e", *target.setup]
        if not directives:
            # Here standard input tells the driver of the submitter's death, so no line may read it.
            setup = ["exec {mw_input}<&0 </dev/null", *setup, "exec <&$mw_input {mw_input}<&-"]
        lines += setup
    if redacted:
        lines.append("mw_end_redaction")
    driver = [python, "-P", "-m", module, place.path]
    return "\n".join([*lines, f"exec {quote_words(driver)}", ""])


def _redact_output(python: str) -> list[str]:
    """Return the lines that pass the script's output through a filter until `mw_end_redaction`."""
    redact = quote_words(agent_command(python, "redact"))
    return [
        f"coproc mw_filter {{ trap '' TERM INT HUP; exec 3>&1 >&2; {redact} || cat; }}",
        "disown  # So that a set-up line's `wait` does not wait for it.",
        "mw_pipe=${mw_filter[1]}",
        "exec {mw_log}>&1 {mw_done}<&${mw_filter[0]} >&$mw_pipe 2>&1 {mw_pipe}>&-",
        "mw_end_redaction() { exec >&$mw_log 2>&1; read -t 2 -u $mw_done || :; }",
    ]


def _on_early_end(
    launch: Launch,
    place: SubmissionDir,
    private: Path | None,
    python: str,
    *,
    queued: bool,
    redacted: bool,
) -> list[str]:
    """Return the traps that store an outcome if the script ends before the driver starts."""
    failure = {"kind": "error", "message": "a module or a set-up line failed"}
    failed = json.dumps({"format": FORMAT, "state": "failed", "failure": failure})
    cancelled = json.dumps({"format": FORMAT, "state": "cancelled"})
    body = [
        f"cd {quote(place.path)}",
        'echo "$mw_end" >.outcome',
        f"mv .outcome {place.outcome.name}",
    ]
    if redacted:
        body.insert(0, "mw_end_redaction")
    if launch.notify:
        body.append(quote_words([python, "-P", "-m", "meshwright.backends.end_notice", place.path]))
    if private:
        body.append(f'cd {quote(private)} && rm -f {" ".join(FILES)} && rmdir "$PWD"')
    # A scheduler's signal may mean a requeue, so there it is for the scheduler to tell.
    on_signal = "trap - EXIT" if queued else f"mw_end={quote(cancelled)}"
    return [
        f"mw_end={quote(failed)}",
        "mw_record_end() {",
        "  set +e",
        *(f"  {line}" for line in body),
        "}",
        f"mw_stopped() {{ {on_signal}; exit 143; }}",
        "trap mw_record_end EXIT",
        "trap mw_stopped TERM INT HUP QUIT",
    ]

"""Calling the user's command and webhook with a job's end."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.agent.results import Failure
from meshwright.base.launch import Launch, resolve_from
from meshwright.base.rundir import SubmissionDir
from meshwright.base.secrets import Redactor

FORMAT = "notification/1"
_MESSAGE_CHARS = 1500


def notify(
    launch: Launch,
    place: SubmissionDir,
    state: str,
    failure: Failure | None,
    secrets: Mapping[str, str],
) -> list[str]:
    """Call the launch's hooks, and return what went wrong with them."""
    hooks, env = launch.notify, {**os.environ, **secrets}
    if hooks is None or ("failed" if state == "lost" else state) not in hooks.when:
        return []
    hide = Redactor(env, launch.secrets).text
    event = _event(launch, place, state, failure)
    event["text"] = hide(event["text"])[:_MESSAGE_CHARS]
    problems = []
    if hooks.run:
        argv = [resolve_from(word, env) for word in hooks.run]
        if problem := _run_command(argv, launch.cwd, env, event, hooks.timeout_s):
            problems.append(f"the notify command {problem}")
    address = resolve_from(hooks.webhook, env)
    if hooks.webhook and (problem := _post(address, event, hooks.timeout_s)):
        problems.append(f"the notify webhook {problem}")
    return [hide(problem) for problem in problems]


def _event(
    launch: Launch, place: SubmissionDir, state: str, failure: Failure | None
) -> dict[str, Any]:
    run, details = place.run, None
    text = f"{run.id} {state if state in ('succeeded', 'failed') else f'is {state}'}"
    if failure:
        text += f": {failure.message}" + (f" on {failure.node}" if failure.node else "")
        keys = ("kind", "message", "role", "rank", "node", "evidence", "advice", "at_fault")
        details = {key: getattr(failure, key) for key in keys}
    return {
        "format": FORMAT,
        "text": text,
        "id": run.id,
        "name": launch.name,
        "state": state,
        "run_dir": str(run.path),
        "attempt": run.last_attempt_number(),
        "failure": details,
    }


def _run_command(
    argv: list[str], cwd: str, env: Mapping[str, str], event: dict[str, Any], timeout_s: float
) -> str:
    told = {
        "MESHWRIGHT_RUN_DIR": event["run_dir"],
        "MESHWRIGHT_STATE": event["state"],
        "MESHWRIGHT_MESSAGE": event["text"].replace("\0", ""),
    }
    try:
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(
                argv,
                cwd=cwd if Path(cwd).is_dir() else None,
                env={**env, **told},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process,
        ):
            try:
                process.communicate(json.dumps(event).encode() + b"\n", timeout_s)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return f"was killed after {timeout_s:g} s"
            output.seek(max(output.seek(0, os.SEEK_END) - 4096, 0))
            last_line = output.read().decode(errors="replace").strip().splitlines()[-1:]
    except (OSError, ValueError) as error:
        return f"could not be run: {error}"
    if not process.returncode:
        return ""
    return ": ".join([f"exited with status {process.returncode}", *last_line])


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Refuse, since the message is for the address that the user gave."""


def _post(address: str, event: dict[str, Any], timeout_s: float) -> str:
    """Post once, and return what went wrong. No message quotes the address."""
    # Slack and Mattermost show `text`, and Discord `content`. A log's text must mention nobody.
    text = event["text"].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body: dict[str, Any] = event | {"text": text, "content": event["text"]}
    body["allowed_mentions"] = {"parse": []}
    headers = {"Content-Type": "application/json", "User-Agent": "meshwright"}
    outcome = [f"did not answer within {timeout_s:g} s"]

    def send() -> None:
        try:
            request = urllib.request.Request(address, json.dumps(body).encode(), headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout_s).close()
            outcome.append("")
        except urllib.error.HTTPError as error:
            error.close()
            outcome.append(f"answered with status {error.code}")
        except Exception as error:
            cause = getattr(error, "reason", error)
            outcome.append(f"could not be reached ({type(cause).__name__})")

    if not address.startswith(("http://", "https://")):
        return "has no address here, since secrets are not stored"
    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    sender.join(timeout_s)
    return outcome[-1]

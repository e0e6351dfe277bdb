"""One call of a command or a webhook at a job's end."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from beds.bed import wait_until
from beds.jobs import Project, shell

PATH = "/hooks/very/private"


@pytest.fixture
def project(local, tmp_path):
    local.env["no_proxy"] = "127.0.0.1"
    return Project(local, tmp_path)


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            listening.posts.append((self.path, body))
            self.send_response(listening.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.posts, listening.status = [], 200
        listening.address = f"http://127.0.0.1:{listening.server_port}{PATH}"
        threading.Thread(target=listening.serve_forever, args=[0.05], daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.parametrize("written", ["${env:TEAM_CHAT}", None])
def test_a_webhook_is_told_once_and_its_address_is_never_stored(project, server, written):
    env = {"TEAM_CHAT": server.address} if written else {}
    notify = {"webhook": written or server.address}
    project.write({"run": shell("env; exit 3")}, restarts=1, notify=notify).run(env=env)
    ((path, body),) = server.posts
    assert (path, body["state"], body["attempt"]) == (PATH, "failed", 2)
    assert "work rank 0 exited with status 3" in body["text"]
    shown = project.done.stderr + project.mw("resume", "latest", env=env).stderr
    assert len(server.posts) == 2
    shown += project.mw("explain", "job.yaml", env=env).stdout
    assert PATH not in shown and PATH.encode() not in project.all_files()


def test_failing_hooks_change_no_result(project, server):
    server.status = 500
    notify = {"webhook": server.address, "run": ["sleep", "300"], "timeout": 1}
    project.write({"run": ["true"]}, notify=notify).succeed()
    assert "the notify command was killed after 1 s" in project.done.stderr
    assert "the notify webhook answered with status 500" in project.done.stderr


@pytest.mark.parametrize(
    ("victim", "state"), [("mw", "cancelled"), ("driver", "lost"), ("setup", "failed")]
)
def test_a_command_is_told_once_whatever_ends_the_job(project, victim, state):
    told = project.folder / "told"
    cluster = {"setup": ["false"]} if victim == "setup" else {}
    role = {"run": shell('touch "$MESHWRIGHT_RUN_DIR/up.0"; sleep 300')}
    with project.write(role, cluster=cluster, notify={"run": shell(f"cat >>{told}")}).start() as mw:
        if victim != "setup":
            project.wait_until_up(1)
            claim = json.loads((project.run_dir / "submissions/1/claim.json").read_text())
            os.kill(
                mw.pid if victim == "mw" else int(claim["driver"].split("-")[-2]), signal.SIGKILL
            )
        mw.communicate()
    wait_until(lambda: told.exists() and told.read_text())
    project.mw("logs", "-f")
    assert [json.loads(line)["state"] for line in told.read_text().splitlines()] == [state]

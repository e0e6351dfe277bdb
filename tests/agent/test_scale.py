"""What keeps a large job off its file system: doorbells, and folders of logs."""

import socket
import sys

import pytest
from beds.bed import wait_until
from beds.jobs import shell

from meshwright.agent.doorbell import AnnouncedJournal, BellServer, connect
from meshwright.agent.journal import JournalReader, JournalWriter
from meshwright.base.rundir import RunDir


@pytest.fixture
def bells(tmp_path):
    journals = [AnnouncedJournal(tmp_path / f"{node}.jsonl", 2000) for node in range(2)]
    server = BellServer(journals, one_machine=True)
    yield server, journals
    server.close()


def test_a_journal_is_opened_only_when_its_bell_has_rung(bells, tmp_path, monkeypatch):
    server, (journal, _) = bells
    bell, writer = connect(server.invitation, 0), JournalWriter(tmp_path / "0.jsonl")
    writer.announce = bell.ring
    for kind in ("first", "second"):
        writer.write(kind)
        (record,) = wait_until(lambda: server.update() or journal.read(), 10)
        assert record["kind"] == kind
    wait_until(lambda: server.update() or journal.bell)
    opened = []
    monkeypatch.setattr(JournalReader, "_from_file", lambda _: opened.append(1) or b"")
    monkeypatch.setattr(journal, "_read_time", journal._read_time - 60)
    assert not journal.read() and not opened
    bell.link.close()
    wait_until(lambda: server.update() or journal.read() or opened, 10)


@pytest.mark.parametrize("sent", ["wrong 0\n", "{token} 7\n", "{token} -1\n", "9" * 5000 + "\n"])
def test_a_connection_that_is_no_agent_is_dropped(bells, sent):
    server, journals = bells
    with socket.create_connection(("127.0.0.1", server.invitation["port"])) as link:
        link.sendall(sent.format(**server.invitation).encode())
        server.update()
        wait_until(lambda: server.update() or not server._bells, 10)
    assert [journal.bell for journal in journals] == [None, None]


def test_a_failure_stops_a_job_whose_agents_do_not_poll(project):
    script = project.folder / "apptainer"
    script.write_text('#!/bin/sh\nuntil [ "$1" = image ]; do shift; done; shift; exec "$@"\n')
    script.chmod(0o755)
    container = {"runtime": "apptainer", "image": "image", "python": sys.executable}
    cluster = {"nodes": 5, "gpus_per_node": 1, "container": container}
    project.write({"gpus": 5, "run": shell("[ $RANK = 3 ] && exit 7; sleep 300")}, cluster=cluster)
    status = project.run(env={"PATH": f"{project.folder}:{project.bed.env['PATH']}"})
    assert (status["failure"]["rank"], status["warnings"]) == (3, [])
    assert '"doorbell"' in (project.run_dir / "attempts/1/orders.jsonl").read_text()


def test_logs_past_a_thousand_have_folders_and_flat_ones_still_open(tmp_path):
    attempt = RunDir(tmp_path).attempt(1)
    places = {999: "train.999.log", 1000: "1000/train.1000.log", 15999: "15000/train.15999.log"}
    assert {rank: attempt.log("train", rank) for rank in places} == {
        rank: attempt.logs_folder / name for rank, name in places.items()
    }
    places[2500] = "train.2500.log"
    for name in places.values():
        (attempt.logs_folder / name).parent.mkdir(parents=True, exist_ok=True)
        (attempt.logs_folder / name).touch()
    assert attempt.logs() == {("train", rank): attempt.log("train", rank) for rank in places}

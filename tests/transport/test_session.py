"""The session and its file copies, with this machine's `sh` as the far side."""

import ast
import os
import random
from contextlib import nullcontext
from pathlib import Path

import pytest
from beds.bed import marked_processes, wait_until

from meshwright.base.errors import MeshwrightError
from meshwright.transport import responder
from meshwright.transport.files import pull, push
from meshwright.transport.session import Transport, Unreachable, connect


class Shell(Transport):
    name = "there"

    def __init__(self, home, command="echo Welcome; printf 'no line end'; exec sh"):
        self.argv = ["env", f"HOME={home}", "sh", "-c", command]

    def shell(self):
        return nullcontext(self.argv)


@pytest.fixture
def far(tmp_path):
    (tmp_path / ".profile").write_text("echo chatter; read answer; export FROM_PROFILE=yes\n")
    with connect(Shell(tmp_path)) as session:
        yield session


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_arguments_variables_and_input_stay_text(far, tmp_path):
    words = ["I'm", '"a b"', "$HOME", "`id`", "", "é\\", "a\nb", "!x"]
    data = random.Random(0).randbytes(300_000)
    script = 'printf "%s\\0" "$@" "$V" "$FROM_PROFILE" >&2; cat; exit 3'
    done = far.run(["sh", "-c", script, "sh", *words], env={"V": "$(id)\n"}, stdin=data)
    assert done.stderr.decode().split("\0")[:-1] == [*words, "$(id)\n", "yes"]
    assert (done.status, done.stdout, far.home) == (3, data, str(tmp_path))
    with pytest.raises(MeshwrightError, match="on there: no-such-program"):
        far.run(["no-such-program"])


def test_a_profile_that_replaces_the_shell_is_passed_over(tmp_path):
    (tmp_path / ".profile").write_text("exec sh\n")
    with connect(Shell(tmp_path)) as far:
        assert far.run(["echo", "hi"]).stdout == b"hi\n"


def test_a_failed_start_is_named(tmp_path):
    failing = Shell(tmp_path, "echo no route >&2")
    with pytest.raises(Unreachable, match="cannot reach there: no route"), connect(failing):
        pass


def test_a_command_ends_with_its_session(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), connect(Shell(tmp_path)) as far:
        far.run(["sh", "-c", "echo up; exec sleep 300"], on_output=interrupt)
    wait_until(lambda: not marked_processes(f"HOME={tmp_path}\0"))


def test_push_sends_what_differs_even_at_the_same_size_and_time(far, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    (here / "a b").mkdir(parents=True)
    names = ["a b/é\n.py", "big", "empty"]
    for name, size in zip(names, (10, 2_500_000, 0), strict=True):
        (here / name).write_bytes(b"x" * size)
    ledger = str(tmp_path / "ledger")
    assert push(far, here, str(there), ledger=ledger) == names
    assert push(far, here, str(there)) == []
    before = (here / names[0]).stat()
    (here / names[0]).write_bytes(b"y" * 10)
    os.utime(here / names[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    (here / "big").unlink()
    (there / "written").write_text("by a job")
    (here / "empty").chmod(0o755)
    assert push(far, here, str(there), ledger=ledger) == [names[0], "empty"]
    assert contents(there) == contents(here) | {"written": b"by a job"}
    assert os.access(there / "empty", os.X_OK)


def test_pull_follows_random_appends_and_replacements(far, tmp_path):
    here, there, rng = tmp_path / "here", tmp_path / "there", random.Random(1)
    (there / "logs").mkdir(parents=True)
    for _ in range(40):
        path = there / rng.choice(["logs/a.log", "logs/b.jsonl", "logs/c.json"])
        if rng.random() < 0.15:
            path.unlink(missing_ok=True)
        else:
            with path.open(rng.choice(["ab", "ab", "wb"])) as file:
                file.write(rng.randbytes(rng.choice([0, 5, 3000])))
        assert pull(far, str(there), here, prune=["logs"])
        assert contents(here) == contents(there)
    assert not pull(far, str(tmp_path / "absent"), here, prune=["logs"])
    assert contents(here) == contents(there)


def test_pull_selects_and_keeps_links_inside(far, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    for name in ("saved/1/weights", "saved/1/big", "other"):
        (there / name).parent.mkdir(parents=True, exist_ok=True)
        (there / name).write_text(name)
    (there / "saved/latest").symlink_to(there / "saved/1")
    (there / "saved/outside").symlink_to(tmp_path)
    pull(far, str(there), here, only=["saved"], skip=["*/big"])
    assert sorted(p.name for p in here.rglob("*")) == ["1", "latest", "saved", "weights"]
    assert (here / "saved/latest").readlink() == Path("1")


def test_the_responder_has_the_syntax_of_old_pythons():
    ast.parse(Path(responder.__file__).read_text(), feature_version=(3, 6))

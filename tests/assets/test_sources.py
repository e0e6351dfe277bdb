import functools
import http.server
import json
import os
import shutil
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest
from assets.repositories import commit, contents, git, stage, stage_one
from recipe.writing import load, refusal, scratch, write  # noqa: F401

from meshwright.assets.staging import Stager
from meshwright.base.files import cache_root
from meshwright.base.rundir import RunDir
from meshwright.runs.record import read_record
from meshwright.runs.start import dry_run, prepare_run, recompile, run_recipe, start_run


def test_a_branch_a_tag_and_a_commit_each_give_their_files():
    first = commit("dep", {"lib/a.py": "one", "README": "x"})
    git("dep", "tag", "--annotate", "--message=v", "1.10")
    git("dep", "branch", "patch/x")
    second = commit("dep", {"lib/a.py": "two"})
    for revision, expected, text in (
        ("", second, b"two"),
        ("1.10", first, b"one"),
        ("patch/x", first, b"one"),
        (first, first, b"one"),
        (first[:8], first, b"one"),
    ):
        staged = stage_one({"git": "dep", "revision": revision, "subfolder": "lib"})
        assert (staged.revision, contents(staged.path)) == (expected, {"a.py": text})
    assert contents(stage_one({"git": "dep", "files": "READ*"}).path) == {"README": b"x"}
    assert "no branch or tag 'mian'" in refusal(
        stage_one, {"git": "dep", "revision": "mian"}, status=1
    )
    assert "has no folder src" in refusal(stage_one, {"git": "dep", "subfolder": "src"}, status=1)


def test_submodules_come_along(monkeypatch):
    commit("inner", {"b.py": "inner"})
    commit("dep", {"a.py": "outer"})
    git("dep", "submodule", "add", "../inner", "third")
    commit("dep", {})
    settings = {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}
    for name, value in settings.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    assert set(contents(stage_one({"git": "dep"}).path)) == {".gitmodules", "a.py", "third/b.py"}


def test_a_refresh_period_holds_until_it_ends_or_is_overruled(monkeypatch):
    daily, now = {"git": "dep", "refresh": "1d"}, time.time()
    first = commit("dep", {"a": "1"})
    old = stage_one(daily)
    second = commit("dep", {"a": "2"})
    assert stage_one(daily).revision == first
    assert stage_one(daily, refresh=True).revision == second
    third = commit("dep", {"a": "3"})
    monkeypatch.setattr(time, "time", lambda: now + 90_000)
    assert stage_one(daily).revision == third
    assert contents(old.path) == {"a": b"1"}


def test_all_points_of_a_sweep_get_one_commit():
    first = commit("dep", {"a": "1"})
    source = load({"assets": {"dep": {"git": "dep"}}}).source
    assert Stager(source.resolve({})).stage("dep").revision == first
    commit("dep", {"a": "2"})
    assert Stager(source.resolve({})).stage("dep").revision == first


def test_a_source_that_is_down_gives_its_last_revision_and_says_so():
    first, notices = commit("dep", {"a": "1"}), []
    stage_one({"git": "dep"})
    shutil.rmtree("dep")
    assert stage_one({"git": "dep"}, notices).revision == first
    assert f"Using {first[:12]}" in notices[0]
    assert refusal(stage_one, {"git": "dep"}, refresh=True, status=1)


def test_a_fallback_is_announced_and_recorded():
    write("pinned", "copy/a.py")
    sources = {"git": "gone", "fallback": [{"path": "missing"}, {"path": "copy"}]}
    role = {"run": ["cat", "${assets.dep}/a.py"]}
    notices = []
    job = start_run(load({"assets": {"dep": sources}, "roles": {"a": role}}), notice=notices.append)
    assert job.driver.wait() == 0
    assert notices[-1] == "warning: asset dep: using its fallback, path copy"
    record = read_record(job.run)["assets"]["dep"]
    assert (record["fallback"], record["source"], len(record["failures"])) == (2, "path copy", 2)


def test_a_failure_names_every_source_and_starts_nothing(mw):
    convert = {"command": ["sh", "-c", "touch ${out}/half; echo out of memory; exit 3"]}
    asset = {"git": "gone", "fallback": [{"path": "missing"}, convert, {"command": ["true"]}]}
    write({"assets": {"dep": asset}, "roles": {"a": {"run": ["touch", "started"]}}})
    done = mw("run", "job.yaml")
    assert done.returncode == 1
    for expected in ("git gone", "missing does not exist", "| out of memory", "wrote nothing"):
        assert expected in done.stderr
    assert [path.name for path in Path().iterdir()] == ["job.yaml"]
    assert not list(cache_root().glob("assets/[ep]*/*"))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A repository behind a real HTTP server that wants a password."""
    commit("www/dep", {"a": "1"})
    git("www/dep", "update-server-info")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.headers["Authorization"] == "Basic bWU6Y2FuYXJ5":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:canary@127.0.0.1:{server.server_port}/dep/.git", requests
        server.shutdown()


def test_credentials_in_a_url_work_and_are_not_recorded(served, mw):
    url, _ = served
    asset = {"git": url.replace("/dep/", "/none/"), "fallback": {"git": url}}
    write({"assets": {"dep": asset}, "roles": {"a": {"run": ["cat", "${assets.dep}/a"]}}})
    done = [mw("run", "job.yaml"), mw("run", "job.yaml", "--dry-run"), mw("explain", "job.yaml")]
    assert done[0].stdout == "[a.0] 1\n"
    assert "canary" not in "".join(x.stdout + x.stderr for x in done)
    assert b"canary" not in b"".join([*contents("runs").values(), *contents(cache_root()).values()])


def test_offline_asks_nobody(served):
    url, requests = served
    assert "offline" in refusal(stage_one, {"git": url}, offline=True, status=1)
    assert not requests
    staged = stage_one({"git": url})
    requests.clear()
    assert stage_one({"git": url}, offline=True) == staged
    assert not requests


def test_a_command_runs_once_for_each_input_and_script():
    commit("dep", {"weights": "abc"})
    write('echo ran >>count; rev <"$1/weights" >"$2/converted"', "convert.sh")
    assets = {
        "converted": {"command": ["sh", "convert.sh", "${assets.dep}", "${out}"]},
        "dep": {"git": "dep"},
    }

    def converted(**options):
        return contents(stage(assets, **options)["converted"].path), len(
            Path("count").read_text()
        ) // 4

    assert converted() == converted() == ({"converted": b"cba"}, 1)
    commit("dep", {"weights": "xyz"})
    assert converted() == ({"converted": b"zyx"}, 2)
    write('echo ran >>count; cp "$1/weights" "$2/converted"', "convert.sh")
    assert converted() == ({"converted": b"xyz"}, 3)
    assert converted(refresh=True) == converted() == ({"converted": b"xyz"}, 4)


def test_a_command_may_run_in_the_job_with_its_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    script = (
        'echo "{\\"on\\": \\"$CUDA_VISIBLE_DEVICES\\", \\"n\\": 1}" >${out}/a.json; test $OK = 1'
    )
    asset = {
        "command": ["sh", "-c", script],
        "where": "compute",
        "gpus": 1,
        "set": {"a.json": {"n": 2}},
    }
    write({"assets": {"dep": asset}, "roles": {"a": {"run": ["cat", "${assets.dep}/a.json"]}}})
    failed = run_recipe("job.yaml", env={"OK": "0"})
    assert (failed.failure.role, failed.run.attempt(1).log("a", 0).exists()) == ("stage-dep", False)
    for roles in ({"a", "stage-dep"}, {"a"}):
        attempt = run_recipe("job.yaml", env={"OK": "1"}).run.attempt(1)
        assert json.loads(attempt.log("a", 1).read_text()) == {"on": "6", "n": 2}
        assert {role for role, _ in attempt.logs()} == roles


def wheel(name, requires):
    Path("wheels").mkdir(exist_ok=True)
    info = f"{name}-1.0.dist-info"
    with zipfile.ZipFile(f"wheels/{name}-1.0-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}.py", f"NAME = {name!r}")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: {requires}\n"
        file.writestr(f"{info}/METADATA", metadata)
        file.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        file.writestr(f"{info}/RECORD", "")


def test_packages_go_beside_the_run_without_those_already_installed():
    wheel("outer", "inner")
    wheel("inner", "click")
    write("KIND = 'path'", "lib/mine.py")
    assets = {
        "packages": {"pip": ["--no-index", "--find-links wheels", "outer"]},
        "lib": {"path": "lib", "pythonpath": True},
    }
    code = "import outer, inner, mine, os; path = os.environ['PYTHONPATH'].split(':')"
    code += "; print(inner.NAME, mine.KIND, path[-2])"
    write(
        {
            "assets": assets,
            "env": {"PYTHONPATH": "/own"},
            "roles": {"a": {"run": [sys.executable, "-c", code]}},
        }
    )
    run = run_recipe("job.yaml").run
    assert run.attempt(1).log("a", 0).read_text() == "inner path /own\n"
    packages = read_record(run)["assets"]["packages"]
    assert packages["revision"] == "inner==1.0 outer==1.0"
    assert not any(name.startswith("click") for name in os.listdir(packages["path"]))  # noqa: PTH208


def test_commands_and_checks_import_the_assets_before_them():
    write("print('imported')", "lib/mine.py")
    made = {"command": ["sh", "-c", f"{sys.executable} -Sm mine >${{out}}/said"]}
    assets = {"lib": {"path": "lib", "files": "*.py", "pythonpath": True}, "made": made}
    checks = {"imports": {"run": [sys.executable, "-Sm", "mine"]}}
    write(
        {
            "assets": assets,
            "checks": checks,
            "roles": {"a": {"run": ["cat", "${assets.made}/said"]}},
        }
    )
    assert run_recipe("job.yaml").run.attempt(1).log("a", 0).read_text() == "imported\n"


def test_a_resumed_run_keeps_its_assets_unless_an_override_changes_them():
    commit("dep", {"a": "tagged"})
    git("dep", "tag", "v1")
    commit("dep", {"a": "submitted"})
    assets = {
        "dep": {"git": "dep", "revision": "${vars.revision}"},
        "made": {"command": ["cp", "${assets.dep}/a", "${out}"]},
    }
    role = {"run": ["cat", "${assets.made}/a"]}
    run = run_recipe(
        write({"vars": {"revision": "main"}, "assets": assets, "roles": {"a": role}})
    ).run
    commit("dep", {"a": "later"})
    for override, text in (("roles.a.gpus=2", "submitted"), ("vars.revision=v1", "tagged")):
        assert Path(recompile(run, [override])[0].roles[0].argv[1]).read_text() == text


def test_preflight_comes_before_any_staging():
    asset = {"command": ["sh", "-c", "touch ran ${out}/prompts.jsonl"]}
    settings = {"prompts": "${assets.dep}/prompts.jsonl", "advantage": "pkpo", "k": 4}
    recipe = {"model": "llama-1m", "batch": {"samples_per_prompt": 2}, "assets": {"dep": asset}}
    recipe["roles"] = {"a": {"engine": "rl", "settings": settings}}
    assert "PKPO" in refusal(start_run, load(recipe))
    assert not Path("ran").exists()


def test_only_a_missing_file_in_an_asset_waits_for_staging():
    def recipe(**settings):
        roles = {"a": {"engine": "train", "settings": settings}}
        return load({"model": "llama-1m", "assets": {"dep": {"git": "dep"}}, "roles": roles})

    commit("dep", {"a": "1"})
    compiled, _ = dry_run(recipe(data="${assets.dep}/text.txt"))
    assert "once assets are staged" in compiled.launch.roles[0].argv[0]
    assert "no such file" in refusal(dry_run, recipe(data="text.txt"))
    assert "unknown setting" in refusal(dry_run, recipe(dta="${assets.dep}/text.txt"))


def test_a_container_gets_the_assets_mounted():
    commit("dep", {"a": "1"})
    cluster = {"backend": "slurm", "container": {"runtime": "apptainer", "image": "a.sif"}}
    recipe = {"cluster": cluster, "assets": {"dep": {"git": "dep"}}, "roles": {"a": {"run": ["x"]}}}
    compiled = prepare_run(load(recipe), RunDir.fresh("job"))
    path = compiled.assets["dep"].path
    assert compiled.launch.target.container.mounts == (f"{path}:{path}",)


def test_the_gate_points_out_another_revision(mw):
    steps = "".join(f'[meshwright] {{"step": {n}, "step_s": 0.1}}\n' for n in range(1, 21))
    write(
        {"assets": {"dep": {"git": "dep"}}, "roles": {"a": {"run": ["cat", "${assets.dep}/log"]}}}
    )
    commits, runs = [], []
    for version in "12":
        commits.append(commit("dep", {"log": steps, "version": version}))
        runs.append(run_recipe("job.yaml").run.path)
    done = mw("gate", runs[1], "--baseline", runs[0])
    assert all(revision[:12] in done.stdout + done.stderr for revision in commits)


def test_a_dry_run_stages_nothing_and_a_check_may_wait_for_an_asset():
    asset = {"command": ["sh", "-c", "touch ran ${out}/made"]}
    checks = {"made": {"run": ["test", "-e", "${assets.dep}/made"]}}
    resolved = load(
        {
            "assets": {"dep": asset},
            "checks": checks,
            "roles": {"a": {"run": ["sh", "${assets.dep}/made"]}},
        }
    )
    assert dry_run(resolved)[0].launch.roles[0].argv[1] == "${assets.dep}/made"
    assert not Path("ran").exists()
    assert run_recipe("job.yaml").state == "succeeded"


@pytest.mark.parametrize(
    ("assets", "message"),
    [
        ({"a": {"git": "x", "path": "y"}}, "exactly one of hub, git"),
        ({"a": {"path": "x", "revision": "main"}}, "`revision` goes with hub or git"),
        ({"a": {"git": "x", "subfolder": "../y"}}, "a path inside the asset"),
        ({"a": {"command": "x", "gpus": 1}}, "needs `where: compute`"),
        ({"a": {"git": "x", "fallback": {"pth": "y"}}}, "Did you mean 'path'?"),
        ({"a": {"path": "${assets.b}"}, "b": {"path": "${assets.a}"}}, "a -> b -> a"),
        ({"a": {"path": "${assets.c}"}}, "${assets.c} names no key"),
        ({"a": {"command": "x", "where": "compute"}, "b": {"path": "${assets.a}"}}, "built later"),
    ],
)
def test_bad_assets(assets, message):
    assert message in refusal(stage, assets)

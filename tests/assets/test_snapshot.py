import json
import os
import site
import sys
from pathlib import Path

import pytest
from assets.repositories import commit, contents, git
from recipe.writing import refusal, scratch, write  # noqa: F401

from meshwright.assets.code_copies import SweepCode
from meshwright.base.rundir import RunDir
from meshwright.recipe.load import load_recipe, read_recipe
from meshwright.runs.follow import follow
from meshwright.runs.record import read_record
from meshwright.runs.start import prepare_run, recompile
from meshwright.runs.submit import submit

MAIN = "import tracked, untracked; print(tracked.X, untracked.X)"


@pytest.fixture
def checkout(tmp_path):
    recipe = {"code": {"snapshot": True}, "roles": {"a": {"run": [sys.executable, "main.py"]}}}
    files = {"jobs/job.yaml": recipe, "jobs/main.py": MAIN, "jobs/tracked.py": "X = 'committed'"}
    commit("repo", files | {".gitignore": "*.bin\ndata/\n", "deleted.txt": "x"})
    write("X = 'edited'", "repo/jobs/tracked.py")
    write("X = 'new'", "repo/jobs/untracked.py")
    write("large", "repo/weights.bin")
    Path("repo/deleted.txt").unlink()
    return tmp_path / "repo"


def prepared(*overrides, notices=None, recipe="repo/jobs/job.yaml", out="runs"):
    notice = (notices if notices is not None else []).append
    return prepare_run(
        load_recipe(recipe, overrides), RunDir.fresh("job", Path(out)), notice=notice
    )


def output(compiled):
    assert follow(submit(compiled.launch, compiled.run)).state == "succeeded"
    return compiled.run.attempt(1).log("a", 0).read_text()


def edit(checkout):
    for name in ("tracked", "untracked"):
        write("X = 'too late'", checkout / f"jobs/{name}.py")


def test_the_job_runs_the_submitted_bytes_and_the_checkout_is_untouched(checkout):
    before = {path: path.stat().st_mtime_ns for path in checkout.rglob("*")}, contents(checkout)
    compiled = prepared()
    assert ({p: p.stat().st_mtime_ns for p in checkout.rglob("*")}, contents(checkout)) == before
    assert sorted(contents(compiled.code.path)) == [
        ".gitignore",
        *(f"jobs/{name}" for name in ("job.yaml", "main.py", "tracked.py", "untracked.py")),
    ]
    edit(checkout)
    assert output(compiled) == "edited new\n"
    code = read_record(compiled.run)["code"]
    assert code["commit"] == git(checkout, "rev-parse", "HEAD")
    assert (code["changed"], code["untracked"]) == (
        ["deleted.txt", "jobs/tracked.py"],
        ["jobs/untracked.py"],
    )
    assert "+X = 'edited'" in (compiled.run.path / "code.diff").read_text()
    (checkout / "jobs/main.py").unlink()
    assert recompile(compiled.run, ["roles.a.gpus=2"])[0].cwd == compiled.launch.cwd


def test_a_held_slurm_job_runs_the_submitted_bytes_and_keeps_its_assets(slurm, checkout):
    commit("dep", {"a": "asset"})
    cluster = json.dumps(slurm.cluster | {"device": "cpu", "options": ["--hold"]})
    run = json.dumps(["sh", "-c", f"{sys.executable} main.py; cat ${{assets.dep}}/a"])
    overrides = [
        f"cluster={cluster}",
        "code.snapshot=null",
        "assets.dep.git=../dep",
        f"roles.a.run={run}",
    ]
    done = slurm.mw(
        "run", "jobs/job.yaml", *overrides, "--detach", "--json", cwd=checkout, check=True
    )
    status = json.loads(done.stdout)
    edit(checkout)
    commit("dep", {"a": "too late"})
    assert slurm.mw("cache", "prune", check=True).stdout.startswith("kept dep")
    slurm.run("scontrol", "release", status["job_id"], check=True)
    assert slurm.wait_for_end(status["run_dir"])["state"] == "succeeded"
    log = RunDir(Path(status["run_dir"])).attempt(1).log("a", 0)
    assert log.read_text().split() == ["edited", "new", "asset"]


@pytest.mark.parametrize("way", ["inherited", "recipe", "editable", "asset"])
def test_imports_by_absolute_path_come_from_the_copy_too(way, checkout, monkeypatch):
    library = write("X = 'frozen'", checkout / "src/library.py").parent
    write("import library; print(library.X)", checkout / "jobs/main.py")
    overrides = [f"roles.a.run=[{sys.executable}, {checkout}/jobs/main.py]"]
    if way == "inherited":
        monkeypatch.setenv("PYTHONPATH", str(library))
    elif way == "editable":
        packages = write(f"{library}\n", "site/project.pth").parent.absolute()
        monkeypatch.setattr(site, "getsitepackages", lambda: [packages])
    else:
        asset = f"assets.lib={{path: {library}, pythonpath: true}}"
        overrides += [asset if way == "asset" else f"env.PYTHONPATH={library}"]
    compiled = prepared(*overrides)
    write("X = 'too late'", library / "library.py")
    write("print('too late')", checkout / "jobs/main.py")
    assert output(compiled) == "frozen\n"


def test_a_submitted_run_is_never_prepared_again(checkout):
    compiled = prepared()
    output(compiled)
    assert "no run overwrites" in refusal(
        prepare_run, load_recipe("repo/jobs/job.yaml"), compiled.run
    )


def test_an_ordinary_word_under_a_secrets_name_leaves_the_code_frozen(checkout):
    compiled = prepared("env.SORT_KEY=untracked")
    assert not (compiled.code.path / "jobs/main.py").is_symlink()


def test_what_one_job_writes_no_other_sees(checkout):
    first, second = (
        prepared("roles.a.run=[sh, -c, 'echo >>tracked.py; wc -l <tracked.py']") for _ in "12"
    )
    assert output(first) == output(second) == "1\n"


def test_the_points_of_a_sweep_start_from_the_same_code(checkout, tmp_path):
    source, code = read_recipe("repo/jobs/job.yaml"), SweepCode(tmp_path / "sweep", 2)
    first = prepare_run(source.resolve({}), RunDir.fresh("one"), code=code)
    edit(checkout)
    write("X = 'written by the first point'", first.run.code / "jobs/tracked.py")
    second = prepare_run(source.resolve({}), RunDir.fresh("two"), code=code)
    assert output(second) == "edited new\n"
    assert "too late" not in (second.run.path / "code.diff").read_text()


def test_ignored_paths_that_the_recipe_names_still_work(checkout):
    write("text", checkout / "jobs/data/train.txt")
    notices = []
    compiled = prepared("roles.a.run=[cat, data/train.txt]", notices=notices)
    assert (output(compiled).strip(), "jobs/data is left out" in notices[0]) == ("text", True)
    write("", "elsewhere.txt")
    assert "lies outside" in refusal(prepared, "roles.a.run=[cat, ../../elsewhere.txt]")
    assert len(list(Path("runs").iterdir())) == 1


def test_links_modes_and_inner_repositories(checkout, tmp_path):
    write("#!/bin/sh\n", checkout / "tool").chmod(0o755)
    (checkout / "inside").symlink_to(checkout / "jobs/tracked.py")
    (checkout / "outside").symlink_to("../shared")
    (checkout / "loop").symlink_to("loop")
    write("shared", "shared")
    commit("module", {"m.py": "m"})
    git(checkout, "submodule", "add", "../module", "third")
    commit(checkout / "cloned", {"c.py": "c", ".gitignore": "*.log"})
    write("", checkout / "cloned/x.log")
    write("", checkout / "env/pyvenv.cfg")
    compiled = prepared()
    edit(checkout)
    files = contents(compiled.code.path)
    assert (files["inside"], files["outside"]) == (b"X = 'edited'", b"shared")
    assert {"third/m.py", "cloned/c.py"} <= set(files)
    assert not {"cloned/x.log", "env/pyvenv.cfg", "third/.git"} & set(files)
    assert os.access(compiled.code.path / "tool", os.X_OK)
    assert read_record(compiled.run)["code"]["submodules"] == {
        "third": git("module", "rev-parse", "HEAD")
    }


def test_a_folder_without_git_is_frozen_without_its_runs():
    write("code: {snapshot: true}\nroles: {a: {run: [ls]}}", "plain/job.yaml")
    write("*.bin", "plain/.gitignore")
    write("", "plain/x.bin")
    for out in ("plain/runs", "plain/runs", "plain/other"):
        assert output(prepared(recipe="plain/job.yaml", out=out)) == "job.yaml\n"
    assert not Path("plain/.git").exists()


def test_too_much_code_is_refused_with_its_largest_parts(checkout):
    write("x" * 3000, checkout / "dump/core")
    said = refusal(prepared, "code.max_size=2KiB")
    assert "code.max_size is 2.0 KiB; the largest parts are dump (2.9 KiB)" in said
    assert not Path("runs").exists()
    assert prepared("code.max_size=2KiB", "code.exclude=dump")


def test_a_secret_in_the_checkout_reaches_neither_copy_nor_diff(checkout, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_canary_0123456789")
    write("X = 'hf_canary_0123456789'", checkout / "jobs/tracked.py")
    compiled = prepared()
    stored = [p for p in compiled.run.path.rglob("*") if p.is_file() and not p.is_symlink()]
    assert not any(b"canary" in path.read_bytes() for path in stored)
    assert output(compiled) == "[redacted] new\n"

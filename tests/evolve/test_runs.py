"""Whole runs through `mw run`, on stand-in endpoints and on tiny local models."""

import itertools
import json
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path
from statistics import fmean

import pytest
from beds.bed import unavailable, wait_until
from beds.jobs import Project
from evolve.fakes import PROGRAM, usual_answer
from evolve.standin import stand_in

from meshwright.base.rundir import RunDir
from meshwright.base.search_record import SearchRecord
from meshwright.engines.evolve.blocks import with_choices
from meshwright.engines.evolve.evaluator import Evaluator
from meshwright.engines.evolve.tasks import load_task
from meshwright.report.evolve import load_searches

TINY = {"layers": 2, "hidden": 32, "heads": 4, "vocab": 256}
TASK = 'it\'s a "task" $HOME'
EVALUATOR = """
import os, runpy
def evaluate(path):
    return {"combined_score": runpy.run_path(path)["value"](), "saw": str(dict(os.environ))}
"""


@pytest.fixture
def project(local, tmp_path):
    made = Project(local, tmp_path / "project")
    (made.folder / TASK).mkdir(parents=True)
    (made.folder / TASK / "initial_program.py").write_text(PROGRAM)
    (made.folder / TASK / "evaluator.py").write_text(EVALUATOR)
    return made


def write(project, settings, gpus=0, **keys):
    role = {"engine": "evolve", "gpus": gpus, "settings": {"task": TASK} | settings}
    return project.write({"work": role}, **keys)


def lines(project, attempt=1):
    found = project.log(attempt=attempt).splitlines()
    return [json.loads(line[13:]) for line in found if line.startswith("[meshwright] {")]


@pytest.mark.slow
def test_a_search_on_a_flaky_endpoint_leaves_everything_in_its_own_run(project, tmp_path):
    faults = itertools.cycle(["429", None, None, "not json", None, None, None, "500", None])
    with (
        stand_in(faults) as server,
        subprocess.Popen(["ray", "999"], executable="sleep") as bystander,
    ):
        try:
            advisor = {"url": server.url, "model": "m", "key_from": "MY_PASS", "retries": 20}
            write(
                project, {"advisor": advisor, "steps": 2, "islands": 2}, pools={"eval": {"gpus": 2}}
            )
            before = set(project.folder.rglob("*"))
            # From elsewhere, twice with one name.
            for _ in range(2):
                done = project.bed.mw(
                    "run",
                    project.folder / "job.yaml",
                    "--out",
                    tmp_path / "out",
                    env={"MY_PASS": "canary-12345"},
                )
                assert done.returncode == 0, done.stderr
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert set(project.folder.rglob("*")) == before
    assert {headers["Authorization"] for headers, _ in server.requests} == {"Bearer canary-12345"}
    runs = list((tmp_path / "out").iterdir())
    assert len(runs) == 2
    for run in runs:
        (search,) = load_searches(RunDir(run))
        assert (
            search.outcomes == {"ok": 8} and len(list(run.glob("evolve/work/transcripts/*"))) == 8
        )
        stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
        assert b"'TMPDIR'" in stored and b"canary" not in stored
    assert "best score" in done.stdout + done.stderr
    report = project.bed.mw("report", run, "--json", "--html", tmp_path / "page.html")
    assert json.loads(report.stdout)["searches"][0]["best"] == search.best
    assert "Lineage" in (tmp_path / "page.html").read_text()


def test_no_device_is_held_while_a_model_answers(project):
    asked = []

    def answer(text):
        asked.append(time.time())
        return usual_answer(text, random.Random(len(asked)))

    with stand_in(answer=answer) as server:
        settings = {
            "advisor": [{"url": server.url, "model": "m", "weight": n} for n in (1, 2)],
            "steps": 2,
            "islands": 1,
            "groups": 1,
        }
        write(project, settings, pools={"eval": {"gpus": 1}}).succeed()
    leases = [
        x
        for step in SearchRecord(project.run_dir / "evolve/work").read_steps()
        for x in step["leases"]
    ]
    assert len(leases) >= 2 and len(asked) >= 6
    assert not any(got <= when <= back for _, _, got, back in leases for when in asked)


def test_a_dead_endpoint_fails_the_run_and_a_budget_ends_it(project):
    up = 6  # Two steps of three questions.
    with stand_in(lambda _: "500" if len(server.requests) > up else None) as server:
        advisor = {
            "url": server.url,
            "model": "m",
            "retries": 0,
            "max_tokens": 10,
            "token_budget": 20_000,
        }
        status = write(project, {"advisor": advisor, "islands": 1, "groups": 1}).run()
        assert (status["state"], project.done.returncode) == ("failed", 1)
        assert "no sample of step 3 got its answers" in project.done.stderr + project.done.stdout
        up = 10**6
        assert project.mw("resume").returncode == 0
    assert [line["step"] for line in lines(project, 2)][:2] == [3, 4]
    assert "the search ends early" in project.log(attempt=2) and len(server.requests) <= 21


def test_a_task_that_cannot_score_fails_the_run_before_any_request(project):
    (project.folder / TASK / "evaluator.py").write_text("import absent_package")
    with stand_in() as server:
        assert (
            write(project, {"advisor": {"url": server.url, "model": "m"}}).run()["state"]
            == "failed"
        )
    assert (
        "absent_package" in project.log() and not server.requests and project.done.returncode == 1
    )


def test_a_model_folder_with_only_its_config_fails_the_run(project):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 4,
    }
    config |= {"vocab_size": 256, "intermediate_size": 64}
    (project.folder / "model").mkdir()
    (project.folder / "model/config.json").write_text(json.dumps(config))
    assert write(project, {}, gpus=1, model="./model").run()["state"] == "failed"
    assert "cannot load the weights" in project.log() and project.done.returncode == 1


@pytest.mark.slow
def test_the_advisor_learns_on_one_rank_answers_on_others_and_resumes(project):
    # One random byte in 28 is a digit from 1 to 9, and only high ones are rewarded.
    (project.folder / TASK / "initial_program.py").write_text(PROGRAM.replace("10", "1"))
    (project.folder / TASK / "task.yaml").write_text(
        "description: Go.\ntarget: 9\nchoices: {x: [1, 2, 3, 4, 5, 6, 7, 8, 9]}"
    )
    settings = {"steps": 10**6, "islands": 8, "groups": 4, "lr": 0.01, "k": 2}
    pins = {"train": {"first_gpu": 0, "gpus": 1}, "rollout": {"first_gpu": 1, "gpus": 2}}
    batch = {"prompt_len": 16, "response_len": 1}
    write(project, settings, gpus=3, model=TINY, batch=batch, plan={"pins": pins}, grace=120)
    with project.start() as process:
        wait_until(lambda: len(lines(project)) >= 6 or process.poll() is not None, 240)
        assert project.mw("cancel").returncode == 0
        process.communicate()
    first = lines(project)
    assert f"checkpoint of step {first[-1]['step']}" in project.log()
    steps = first[-1]["step"] + 30
    assert project.mw("resume", "latest", f"roles.work.settings.steps={steps}").returncode == 0
    later = lines(project, 2)
    assert f"advisor resumed after step {first[-1]['step']}" in project.log(attempt=2)
    assert later[0]["step"] > first[-1]["step"] and later[-1]["step"] == steps
    # The trainer finds the very probabilities that the rollout drew from, step after step.
    assert [line["importance"] for line in first + later] == pytest.approx(
        [1] * len(first + later), abs=1e-4
    )
    assert first[0]["reward"] < 0 and fmean(line["reward"] for line in later[-5:]) > 1.5
    assert (project.run_dir / "checkpoints/work/model/model.safetensors").is_file()
    assert not project.survivors()


@pytest.mark.parametrize("part", ["advisor", "implementer"])
@pytest.mark.slow
def test_a_local_model_works_with_an_endpoint(project, part):
    with stand_in() as server:
        settings = {key: {"url": server.url, "model": "m"} for key in ("advisor", "implementer")}
        settings |= {part: "local", "steps": 2, "islands": 2, "groups": 1}
        write(
            project, settings, gpus=1, model=TINY, batch={"prompt_len": 64, "response_len": 8}
        ).succeed()
    (search,) = load_searches(RunDir(project.run_dir))
    # A random model advises as well as any, but writes no code.
    assert search.outcomes == ({"ok": 4} if part == "advisor" else {"compile": 4})
    assert ("loss" in lines(project)[-1]) == (part == "advisor")


def test_the_example_task_has_room_to_improve():
    if not shutil.which("cc"):
        unavailable("needs a C compiler")
    task = load_task(Path(__file__).parents[2] / "examples/matmul")
    tuned = with_choices(task.program, task.choices, {"ORDER": "ikj", "TILE": "32"})
    with Evaluator(task) as judge:
        assert judge.evaluate(task.program).score == pytest.approx(1, abs=0.3)
        assert judge.evaluate(tuned).score > 2
        assert judge.evaluate(task.program.replace("+= a[", "= a[")).status == "error"


@pytest.mark.slow
def test_a_search_runs_against_transformers_serve(loopback, project, tmp_path):
    import transformers

    from meshwright.spec.catalogue import resolve_model
    from meshwright.spec.hf_config import config_from_model
    from meshwright.workloads.text import TextCodec

    shape, folder = resolve_model(TINY), str(tmp_path / "model")
    config = transformers.AutoConfig.for_model(**config_from_model(shape))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = TextCodec(shape).tokenizer
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    project.bed = loopback
    with (tmp_path / "server.log").open("w") as log:
        serve = ("transformers", "serve", folder, "--host", "127.0.0.1", "--port", "8123")
        server = loopback.popen(*serve, "--log-level", "info", stdout=log, stderr=log)
    try:
        wait_until(
            lambda: "running on" in Path(log.name).read_text() or server.poll() is not None, 200
        )
        advisor = {"url": "http://127.0.0.1:8123/v1", "model": folder, "max_tokens": 8}
        write(project, {"advisor": advisor, "steps": 1, "islands": 2, "groups": 1}).succeed()
    finally:
        loopback.send_signal(server, signal.SIGKILL)
        server.wait()
    # The model is random, so every sample has its answers, and none has a program.
    record = SearchRecord(project.run_dir / "evolve/work")
    assert load_searches(RunDir(project.run_dir))[0].outcomes == {"compile": 2}
    assert record.read_usage("advisor") > 2 * len(PROGRAM)

"""Kubernetes' manifests and states, without a cluster. check_kubernetes.py has the real one."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

import meshwright
from meshwright.backends.interface import Outage, Refused
from meshwright.backends.kubernetes import roster
from meshwright.backends.kubernetes.kubectl import error_from
from meshwright.backends.kubernetes.manifests import literal, merged
from meshwright.backends.kubernetes.states import job_state
from meshwright.backends.kubernetes.volume import save_address
from meshwright.base.errors import InputError
from meshwright.base.launch import load_launch, save_launch
from meshwright.base.rundir import RunDir
from meshwright.recipe.load import load_recipe
from meshwright.runs.start import dry_run
from meshwright.runs.submit import render

RECIPE = """
name: My job_
roles: {work: {run: [python, -V], gpus: 16}}
cluster: {backend: kubernetes, volume: shared, container: {image: t:1}, device: h100}
"""


@pytest.fixture
def rehearse(tmp_path):
    (tmp_path / "job.yaml").write_text(RECIPE)
    return lambda *overrides: dry_run(load_recipe(tmp_path / "job.yaml", overrides), out=tmp_path)


def pod_of(job):
    return job["spec"]["template"]["spec"]


def test_a_job_has_one_pod_for_each_node(rehearse, tmp_path):
    compiled, sent = rehearse()
    spec, (container,) = sent.job["spec"], pod_of(sent.job)["containers"]
    assert re.fullmatch(r"my-job-[\d-]{16}[0-9a-f-]{17}", sent.job["metadata"]["name"])
    assert (spec["completionMode"], spec["completions"], spec["parallelism"]) == ("Indexed", 2, 2)
    assert not spec["suspend"]
    assert container["resources"]["requests"] == {"cpu": "8", "nvidia.com/gpu": "8"}
    parts = {each["mountPath"]: each.get("subPath") for each in container["volumeMounts"]}
    assert parts[str(tmp_path)] == parts[str(compiled.run.path)] + "/code"
    assert "podAntiAffinity" in pod_of(sent.job)["affinity"]
    assert pod_of(sent.job)["terminationGracePeriodSeconds"] > compiled.launch.checkpoint_grace_s


@pytest.mark.parametrize(
    ("override", "limits"),
    [
        ("cluster.device=mi300x", {"amd.com/gpu": "8"}),
        ("cluster.device=cpu", {}),
        ("cluster.kubernetes.gpu_resource=nvidia.com/mig-1g", {"nvidia.com/mig-1g": "8"}),
        ("cluster.resources.memory=1Ti", {"nvidia.com/gpu": "8", "memory": "1Ti"}),
    ],
)
def test_resources(rehearse, override, limits):
    assert pod_of(rehearse(override)[1].job)["containers"][0]["resources"]["limits"] == limits


def test_a_site_s_settings_reach_the_job_and_the_access_pod_takes_no_device(rehearse, tmp_path):
    settings = """{rdma: {rdma/hca: 2}, shared_memory: 1GiB, node_selector: {a.b/fast: true},
        tolerations: [{key: spot, operator: Exists}], patch: {spec: {template: {spec: {
        serviceAccountName: me, containers: [{name: meshwright, imagePullPolicy: Always}]}}}}}"""
    compiled, sent = rehearse(f"cluster.kubernetes={settings}", "cluster.queue=team")
    pod, access = pod_of(sent.job), pod_of(sent.address.access)
    assert sent.job["spec"]["suspend"]
    assert sent.job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert pod["nodeSelector"] == {"a.b/fast": "true"}
    assert pod["containers"][0]["resources"]["limits"]["rdma/hca"] == "2"
    assert pod["containers"][0]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert {"medium": "Memory", "sizeLimit": str(2**30)} in [
        x.get("emptyDir") for x in pod["volumes"]
    ]
    for each in (pod, access):
        assert [x["key"] for x in each["tolerations"]] == ["spot", "nvidia.com/gpu"]
        assert each["serviceAccountName"] == "me"
        assert each["containers"][0]["imagePullPolicy"] == "Always"
    assert access["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory"}
    save_launch(compiled.launch, tmp_path / "launch.json")
    assert load_launch(tmp_path / "launch.json") == compiled.launch


def test_a_dry_run_prints_the_manifests_and_no_secret_or_argument(rehearse, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "canary-1")
    _, sent = rehearse("roles.work.run=[echo, canary-2]", "cluster.kubernetes.node_selector.a=no")
    printed = sent.text().partition("\n")[2].partition("\nEach pod runs")[0]
    reader = YAML(typ="safe")
    reader.version = (1, 1)  # As kubectl reads it.
    assert list(reader.load_all(printed)) == sent.as_json()["manifests"]
    assert sent.as_json()["manifests"][1] == sent.job
    assert "canary" not in sent.text()


def test_a_built_in_engine_runs_in_the_image_s_python(rehearse, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "text.txt").write_text("text")
    role = "roles.work={engine: train, run: null, settings: {data: text.txt}}"
    compiled, sent = rehearse(role, "model=llama-3-8b", "cluster.container.python=/opt/py")
    assert compiled.launch.roles[0].argv[0] == "/opt/py"
    assert sys.executable not in sent.text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.volume=null", "needs `volume`"),
        ("cluster.namespace=--all", "lower-case letters"),
        ("cluster.options=[--mem=0]", "no use for `options`"),
        ("cluster.backend=slurm", "needs a `runtime`"),
        ("cluster.kubernetes.mount=data", "absolute path"),
        ("cluster.kubernetes.mounted_here=true", "outside the volume"),
        ("cluster.kubernetes.patch.spec.completions=1", "may not change spec.completions"),
        ("cluster.kubernetes.patch.spec=3", "may not change spec"),
        ("cluster.kubernetes.patch.metadata.annotations.a=${env:HF_TOKEN}", "secret"),
        ("code.snapshot=false", "need a frozen copy"),
    ],
)
def test_bad_settings_are_refused(rehearse, monkeypatch, override, message):
    monkeypatch.setenv("HF_TOKEN", "canary-12345")
    with pytest.raises(InputError, match=re.escape(message)):
        rehearse(override)


def test_a_resume_keeps_the_run_s_folder_and_a_copy_may_not_share_it(rehearse, tmp_path):
    compiled, first = rehearse()
    copy = RunDir(tmp_path / "copy")
    for run in (compiled.run, copy):
        run.submission(1).path.mkdir(parents=True)
        save_address(first.address, run.submission(1))
    second = render(compiled.launch, compiled.run, 2).address
    assert replace(second, name=first.address.name) == first.address != second
    with pytest.raises(InputError, match="is a copy of"):
        render(compiled.launch, copy, 2)


def test_what_runs_in_a_pod_needs_only_the_standard_library():
    modules = "kubernetes.pod kubernetes.backend driver diagnosis evidence node_faults node_check"
    code = "".join(f"import meshwright.backends.{name}\n" for name in modules.split())
    env = {"PYTHONPATH": str(Path(meshwright.__file__).parents[1])}
    subprocess.run([sys.executable, "-S", "-c", code], env=env, check=True)


@given(st.text("$()A\\ "))
def test_a_word_survives_the_kubelet_s_expansion(word):
    expanded = re.sub(r"\$\$|\$\(A\)", lambda x: "$" if x[0] == "$$" else "value", literal(word))
    assert expanded == word


def test_how_a_patch_merges():
    base = {"a": 1, "b": [{"name": "x", "v": 1}], "c": [1], "m": [{"name": "v", "mountPath": "/a"}]}
    patch = {"a": None, "b": [{"name": "x", "w": 2}, {"name": "y"}], "c": [2]}
    patch["m"] = [{"name": "v", "mountPath": "/b"}]
    before = json.dumps(base)
    assert merged(base, patch) == {
        "b": [{"name": "x", "v": 1, "w": 2}, {"name": "y"}],
        "c": [2],
        "m": base["m"] + patch["m"],
    }
    assert json.dumps(base) == before


def job(*conditions, suspend=False, **metadata):
    return {
        "metadata": {"uid": "job", "labels": {}, **metadata},
        "spec": {"completions": 2, "suspend": suspend},
        "status": {"conditions": [{"type": each, "status": "True"} for each in conditions]},
    }


def pod(phase, *conditions, **state):
    containers = [{"name": "meshwright", "image": "t:1", "state": state}] if state else []
    status = {"phase": phase, "conditions": conditions, "containerStatuses": containers}
    return {"metadata": {"name": "p", "uid": "pod"}, "spec": {"nodeName": "n1"}, "status": status}


RUNNING = pod("Running")
NO_ROOM = {
    "type": "PodScheduled",
    "status": "False",
    "message": "2 Insufficient cpu. preemption: no",
}
UNPULLED = pod("Pending", waiting={"reason": "ImagePullBackOff", "message": "denied"})
EVICTED = pod(
    "Failed", {"type": "DisruptionTarget", "status": "True"}, terminated={"exitCode": 137}
)
TOO_LARGE = pod("Failed", terminated={"exitCode": 137, "reason": "OOMKilled"})


@pytest.mark.parametrize(
    ("found", "pods", "state", "detail"),
    [
        (job(), [RUNNING, RUNNING, EVICTED], "running", ""),
        (job(), [RUNNING, pod("Succeeded")], "running", ""),
        (job(suspend=True), [], "queued", "its Job is suspended"),
        (job(), [], "queued", "a pod cannot be created: exceeded quota"),
        (job(), [pod("Pending")], "queued", "a pod is starting: no such secret"),
        (job(), [pod("Pending"), UNPULLED], "queued", "the image t:1 cannot be pulled: denied"),
        (
            job(),
            [RUNNING, pod("Pending", NO_ROOM)],
            "queued",
            "1 of 2 pods run; a pod cannot be scheduled: 2 Insufficient cpu.",
        ),
        (job(deletionTimestamp="now"), [RUNNING], "running", "its pods are stopping"),
        (job("Complete"), [], "ended", ""),
    ],
)
def test_states(found, pods, state, detail):
    answer = job_state(found, pods, lambda: {"job": "exceeded quota", "pod": "no such secret"})
    assert (answer.state, answer.detail, answer.result) == (state, detail, None)


def test_a_failed_job_names_the_pod_that_ended_it():
    failure = job_state(job("Failed"), [EVICTED, TOO_LARGE], dict).result.failure
    assert (failure.kind, failure.node) == ("host_oom", "n1")
    assert "no longer in the cluster" in job_state(None, [], dict).result.failure.message


@pytest.mark.parametrize(
    ("printed", "kind"),
    [
        ('Error from server (Forbidden): User "u" cannot create resource "jobs"', Refused),
        ('The Job "x" is invalid: spec.template', Refused),
        ("E0102 10:00:00 memcache.go:265] (NotFound)\nThe connection was refused", Outage),
        ("Error from server (Timeout): request did not complete", Outage),
    ],
)
def test_only_a_clear_refusal_means_that_nothing_was_submitted(printed, kind):
    assert type(error_from(printed)) is kind


def test_a_pod_counts_as_up_only_while_its_heartbeat_moves(tmp_path, monkeypatch):
    place = RunDir(tmp_path).submission(1)
    place.pods.mkdir(parents=True)
    watched, beats = roster.Roster(place, [0]), []
    monkeypatch.setattr(roster.shared_fs, "modified_ns", lambda _: len(beats))

    def after(*events, beat=True):
        beats.extend([1] if beat else [])
        with roster.pod_journal(place, 0).open("a") as journal:
            journal.writelines(json.dumps(event) + "\n" for event in events)
        watched.update()
        return watched.pods[0]

    assert not after({"kind": "up", "token": "killed"}).is_ready
    assert not after(beat=False).is_ready
    assert after().is_ready
    assert not after({"kind": "leaving"}).is_ready
    assert after({"kind": "gone"}).is_lost
    assert not after({"kind": "up", "token": "new"}).is_lost
    assert after().is_ready
    monkeypatch.setattr(roster, "SILENT_S", -1)
    assert after(beat=False).is_lost

"""Real ranks for tests, forked from a server that has imported torch once."""

import json
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
from beds import cuda

from meshwright.engines import Role, find_engine
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.flows import build_flow
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import Layout
from meshwright.spec.placement import Placement, Plan

TINY = {"layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn": 48, "vocab": 256}

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "meshwright.workloads.train.__main__",
        "meshwright.workloads.rl.__main__",
        "peft",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        __name__,
    ]
)


def at(first_gpu=0, **layout):
    return Placement(first_gpu, Layout(**layout))


def assert_same_weights(first, second, tolerance=2e-6):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def make_plan(
    engine, places, *, model=TINY, flow=None, batch, settings=None, order=None, device="cpu", **job
):
    """Return a plan with each call where `places` says: by name, else under `*`."""
    places = places if isinstance(places, dict) else {"*": places}
    gpus = max(place.span.stop for place in places.values())
    cluster = Cluster(find_device(device), gpus, gpus)
    found = find_engine(engine)
    model = resolve_model(model if isinstance(model, dict) else str(model))
    job = Job(model, cluster, flow or found.flows[0], batch=Batch(**batch), **job)
    built = build_flow(found.prepare(job, settings or {}))
    found.space(built, cluster)
    calls = {call.name: places.get(call.name) or places["*"] for call in built.calls}
    return Plan(calls, tuple(order or calls), flow=built, cluster=cluster, engine=engine)


@dataclass
class Ranks:
    folder: Path
    processes: list

    def output(self, rank=0):
        path = self.folder / f"{rank}.log"
        return path.read_text() if path.exists() else ""

    @property
    def steps(self):
        lines = self.output().split("\n")[:-1]
        return [json.loads(line[13:]) for line in lines if line.startswith("[meshwright] ")]

    def figures(self, key):
        return [step[key] for step in self.steps if key in step]

    def wait_for(self, text):
        while text not in self.output():
            assert all(process.is_alive() for process in self.processes), self.output()
            time.sleep(0.01)

    def wait(self, status=0):
        try:
            for process in self.processes:
                process.join(200)
            outputs = "\n".join(self.output(rank)[-3000:] for rank in range(len(self.processes)))
            assert {process.exitcode for process in self.processes} == {status}, outputs
        finally:
            self.kill()
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def weights(self, name="model"):
        from safetensors.numpy import load_file

        return load_file(self.folder / "checkpoints" / name / "model.safetensors")


def start(folder, engine, places, settings, *, workdir=None, env=None, **plan):
    """Start the ranks on the files that the engine writes for a hand-made plan.

    With `device="h100"`, each rank has an emulated CUDA device.
    """
    made = make_plan(engine, places, settings=settings, **plan)
    workdir = workdir or folder.parent
    role = Role("main", settings=settings, plan=made, folder=folder, workdir=workdir)
    folder.mkdir(exist_ok=True)
    for name, text in find_engine(engine).command(role).files.items():
        (folder / name).write_text(text)
    for stale in (folder / "store", *folder.glob("*.log")):
        stale.unlink(missing_ok=True)
    size, env = made.cluster.gpus, dict(os.environ) | (env or {})
    if "device" in plan:
        cuda.library()
        env["EMULATE_CUDA"] = "1"
    processes = [
        SERVER.Process(target=_rank, args=(engine, folder, workdir, rank, size, env), daemon=True)
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    return Ranks(folder, processes)


def run(*args, status=0, **options):
    return start(*args, **options).wait(status)


def _rank(engine, folder, workdir, rank, size, env):
    import torch

    from meshwright.workloads.loop import main

    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    os.chdir(workdir)
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size
    )
    if "EMULATE_CUDA" in env:
        os.environ["LOCAL_RANK"] = str(rank)
        import_module("beds.cuda.device").install(rank, size)
    sys.argv = [engine, str(folder)]
    main(import_module(f"meshwright.workloads.{engine}.__main__").run)

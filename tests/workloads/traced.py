"""One rank of a plan, traced on an emulated CUDA device whose tensors have shapes only.

The other ranks do not exist. Collectives do nothing, and what the others would send is made up.
"""

import contextlib
import io
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from beds import cuda
from workloads.ranks import SERVER

from meshwright import Layouts, Request, estimate, find_engine
from meshwright.engines import Role
from meshwright.spec.catalogue import resolve_model
from meshwright.spec.cluster import Cluster
from meshwright.spec.devices import find_device
from meshwright.spec.job import Batch, Job
from meshwright.spec.layout import Pin

TASK = """
def prompts():
    return [[1 + row] * {prompt_len} for row in range({count})]

def reward(prompt_ids):
    return 1.0
"""


@dataclass(frozen=True)
class Case:
    """A job on H100s, with what it pins of each call's layout. The planner chooses the rest."""

    model: str | dict
    gpus: int
    flow: str
    batch: dict
    pins: dict
    options: dict

    @property
    def engine(self):
        return "train" if self.flow in ("train", "sft") else "rl"

    @property
    def settings(self):
        settings = {"steps": 2, "save": False}
        if self.engine == "rl":
            settings |= {"prompts": "task.py:prompts", "kl": 0.1, "ignore_eos": True}
            settings |= {"keep_samples": 0}
            settings |= {"reward": "task.py:reward"} if "grpo" in self.flow else {}
        return settings

    def plan(self):
        cluster = Cluster(find_device("h100"), self.gpus, min(self.gpus, 8))
        pins = {name: Pin(**pin) for name, pin in self.pins.items()}
        model, batch = resolve_model(self.model), Batch(**self.batch)
        job = Job(model, cluster, self.flow, batch=batch, pins=pins, **self.options)
        return Request(job, self.engine, self.settings, use_cache=False).plan()


def train(model, gpus, seq_len, passes, options=None, **pin):
    batch = {"global_batch": gpus // pin.get("tp", 1) * pin["micro_batch"] * passes}
    pin = {"tp": 1, "dp": gpus // pin.get("tp", 1)} | pin
    return Case(model, gpus, "train", batch | {"seq_len": seq_len}, {"*": pin}, options or {})


def rl(model, gpus, flow, prompts, samples, lengths, pins=None, **options):
    batch = {"global_batch": prompts, "samples_per_prompt": samples}
    batch |= {"prompt_len": lengths[0], "response_len": lengths[1]}
    return Case(model, gpus, flow, batch, pins or {}, options)


def planned_peaks(plan, rank=0):
    """Return the bytes that the plan expects tensors to take on a rank, while each call runs.

    A plan's own figures also hold the allocator's gaps, which a trace does not have.
    """
    found = {
        call.name: estimate(
            call, plan.cluster, Layouts.of([plan.calls[call.name].layout]), framework="meshwright"
        )
        for call in plan.flow.calls
        if rank in plan.calls[call.name].span
    }
    held = sum(plan.calls[name].static_bytes for name in found)
    return {
        name: held + plan.calls[name].active_bytes - each.memory_parts["fragmentation"][0]
        for name, each in found.items()
    }


@dataclass(frozen=True)
class Trace:
    peaks: dict
    """The most bytes on the device while each call runs, in the second step."""
    started_at_bytes: list
    """The bytes on the device when each communicator was first used."""


def trace(case, plan, rank=0):
    cuda.library()
    with ProcessPoolExecutor(1, SERVER) as pool, tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        prompts = {"prompt_len": case.batch.get("prompt_len"), "count": case.batch["global_batch"]}
        (folder / "task.py").write_text(TASK.format(**prompts))
        role = Role("main", settings=case.settings, plan=plan, folder=folder, workdir=folder)
        for name, text in find_engine(case.engine).command(role).files.items():
            (folder / name).write_text(text)
        step, started = pool.submit(_last_step, case.engine, folder, plan, rank).result()
    calls = step.get("calls") or {plan.order[0]: step}
    return Trace({name: figures["peak_bytes"] for name, figures in calls.items()}, started)


def _last_step(engine, folder, plan, rank):
    import torch.distributed as dist
    import torch.distributed._tools.fake_collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.chdir(folder)
    os.environ["LOCAL_RANK"] = str(rank % 8)
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=rank, world_size=plan.cluster.gpus, store=FakeStore())
    mode = import_module("beds.cuda.device").install(rank % 8, values=False, total_bytes=1 << 50)
    _stand_in_for_others(plan)
    _decode_only_twice()
    logged = patch("meshwright.workloads.loop.StepLoop._log")
    with logged as log, contextlib.redirect_stdout(io.StringIO()):
        import_module(f"meshwright.workloads.{engine}.__main__").run(folder)
    return log.call_args.args[0], list(mode.started_at_bytes.values())


def _stand_in_for_others(plan):
    import torch
    import torch.distributed as dist

    from meshwright.workloads.checkpoints import Checkpoints
    from meshwright.workloads.rl import calls, exchange, prompts
    from meshwright.workloads.sequences import Sequences

    def gather(values, value, group=None):
        values[:] = [value] * len(values)

    def join_rows(mesh, mine):
        return {key: torch.cat([rows] * mesh.layout.dp) for key, rows in mine.items()}

    def get(own, name, previous=False):
        kept, call = own.previous if previous else own._now, plan.flow.call(name)
        rows = torch.arange(call.global_batch)
        prompt = rows // plan.flow.samples_per_prompt
        scores = torch.zeros(call.global_batch, call.seq_len)
        made_up = {
            "tokens": (1 + prompt[:, None]).repeat(1, call.seq_len),
            "starts": torch.full_like(rows, call.seq_len - call.response_len),
            "ends": torch.full_like(rows, call.seq_len),
            "rows": prompt,
            "rewards": rows.double() % 2,
        }
        return kept.setdefault(name, made_up | {"log_probs": scores, "scores": scores})

    def as_new_texts(own, call, output):
        """A real reward model is pretrained, and reads each sample anew in its own tokens."""
        return Sequences.of(
            [([row, *ids[1:]], []) for row, ids in enumerate(output["tokens"].tolist())]
        )

    def alone(init):
        def started(own, context, *args, **options):
            with patch.multiple(context.world, rank=0, size=1, gather=lambda value: [value]):
                init(own, context, *args, **options)

        return started

    dist.all_gather_object, dist.isend = gather, lambda *args, **options: None
    calls.join_rows, exchange.Exchange.get = join_rows, get
    Checkpoints._from_first = lambda own, work: work()
    calls.CallRunner._for_reward = as_new_texts
    prompts.Prompts.__init__ = alone(prompts.Prompts.__init__)


def _decode_only_twice():
    """Skip the model in all but a batch's first and last decoding steps, whose shapes differ."""
    from meshwright.workloads.attention import KVCache
    from meshwright.workloads.parallel_model import ParallelModel

    run = ParallelModel.run

    def shortened(net, ids, positions, picks, attend):
        decodes = isinstance(attend, KVCache)
        if decodes and attend.prompt_width + 1 < attend.length < attend._width - 1:
            width = net.call.model.vocab // net.mesh.layout.tp
            return ids.new_empty((len(ids), width), dtype=net.dtype)
        return run(net, ids, positions, picks, attend)

    ParallelModel.run = shortened

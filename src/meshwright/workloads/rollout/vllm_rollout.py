"""Generation by vLLM. Each rank of the call has one vLLM process, on its own device."""

import gc
import os
import secrets
import sys
import time
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.base.errors import MeshwrightError
from meshwright.cost.estimate import call_setup
from meshwright.cost.kv_cache import CacheSize
from meshwright.cost.layouts import Layouts
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.placement import Placement, Plan
from meshwright.workloads.generation import Sampling, as_batch
from meshwright.workloads.models import open_model
from meshwright.workloads.parallel_model import DTYPES, ParallelModel, parameter_shapes
from meshwright.workloads.rollout.host_weights import HostWeights
from meshwright.workloads.rollout.interface import end_tokens
from meshwright.workloads.rollout.vllm_process import VllmProcess, vllm_environment
from meshwright.workloads.sequences import Ids, Sequences
from meshwright.workloads.world import CallMesh

_CPU_PAGE_TOKENS = 128


def engine_options(
    call: Call, place: Placement, cluster: Cluster, *, sleeps: bool
) -> dict[str, Any]:
    """Return the arguments of vLLM's engine that the plan decides."""
    layout = place.layout
    options = {
        "dtype": str(DTYPES[call.dtype]).removeprefix("torch."),
        "tensor_parallel_size": layout.tp,
        "max_model_len": call.seq_len,
        "max_num_seqs": layout.micro_batch,
        "max_num_batched_tokens": min(
            call.max_num_batched_tokens, layout.micro_batch * call.seq_len
        ),
        "enable_prefix_caching": call.prefix_caching,
        # On a CPU there are no graphs to gain, and compiling would take minutes.
        "enforce_eager": not call.cuda_graphs or cluster.device.vendor == "cpu",
        "enable_sleep_mode": sleeps,
    }
    if layout.memory_percent:
        return options | {"gpu_memory_utilization": layout.memory_percent / 100}
    # Without a share, as on a CPU, the cache holds `micro_batch` whole sequences and a spare page.
    cache = CacheSize(call_setup(call, cluster, Layouts.of([layout]), framework="vllm"))
    pages = -(-call.seq_len // _CPU_PAGE_TOKENS) + 1
    size = int(np.max(cache.sequence_bytes(pages * _CPU_PAGE_TOKENS))) * layout.micro_batch
    # vLLM then ignores the share, except that it will not start unless so much is free.
    return options | {"kv_cache_memory_bytes": size, "gpu_memory_utilization": 0.01}


class VllmRollout:
    """A call that vLLM generates. Every rank of the world must construct it.

    New weights arrive in `weights`, on the host, and vLLM takes them when the call next runs.
    """

    def __init__(self, call: Call, mesh: CallMesh, source: Placement) -> None:
        self._call, self.mesh = call, mesh
        self.weights = HostWeights(mesh, source)
        if any(len(node) % mesh.layout.tp for node in self.weights.nodes):
            raise MeshwrightError(
                f"a vLLM replica of {call.name}, with tp {mesh.layout.tp}, would span two nodes",
                remedy="Pin the call to a tp that divides its GPUs on every node.",
            )
        self.end_tokens: list[int] = []
        self._process: VllmProcess | None = None
        self._folder: TemporaryDirectory[str] | None = None
        self._sleeps = self._asleep = False
        self._stale = True
        if mesh.member:
            model = open_model(call, trained=False)
            self.end_tokens, self._shapes = end_tokens(model), parameter_shapes(model)
            self._config = deepcopy(model.config)
            self._config.architectures = [type(model).__name__]
            saved = model.state_dict().keys()
            buffers = {n: b for n, b in model.named_buffers() if n in saved and not b.is_meta}
            self.weights.allocate(self._shapes, DTYPES[call.dtype], buffers)

    def start(self, plan: Plan, python: str) -> None:
        """Start this rank's vLLM. If other calls use its device, it sleeps until it is needed."""
        assert plan.cluster is not None  # `open_context` has refused a plan without one.
        mesh, cluster, vendor = self.mesh, plan.cluster, plan.cluster.device.vendor
        others = (place.span for name, place in plan.calls.items() if name != self._call.name)
        shared = any(rank in span for span in others for rank in mesh.placement.span)
        self._sleeps = shared and vendor != "cpu"
        # Only the owner can enter this folder. Without a tokenizer or a generation config in it,
        # nothing of the model's can change the sampling.
        self._folder = TemporaryDirectory(prefix="mw-vllm-", ignore_cleanup_errors=True)
        self._config.save_pretrained(self._folder.name)
        stores = mesh.gather(str(Path(self._folder.name, secrets.token_hex(8))))
        tp, tp_rank = mesh.layout.tp, mesh.tp_rank
        env = vllm_environment(os.environ, vendor, tp, tp_rank, other_python=bool(python))
        env["VLLM_RPC_BASE_PATH"] = self._folder.name
        # Replicas would otherwise compile into the same files at the same time.
        cache = Path(env.get("VLLM_CACHE_ROOT") or Path.home() / ".cache/vllm")
        env["VLLM_CACHE_ROOT"] = str(cache / f"replica-{mesh.dp_rank}")
        self._free_cached_memory()
        program = os.path.expanduser(python) or sys.executable  # noqa: PTH111
        self._process = VllmProcess(program, env, [self.weights.descriptor])
        options = engine_options(self._call, mesh.placement, cluster, sleeps=self._sleeps)
        self._ask("start", options | {"model": self._folder.name}, stores[mesh.dp_rank * tp])
        self.leave()

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._process is None:
            raise RuntimeError("vLLM has not been started")
        return self._process.call(method, *arguments)

    def receive(self, source: ParallelModel | None) -> float:
        """Take the source's weights, and return the seconds that it took.

        All ranks of the call and of the source must call this; only the latter have a `source`.
        """
        self.weights.barrier()
        started = time.perf_counter()
        shapes, held = (source.weight_shapes, source.weights()) if source else (self._shapes, {})
        self.weights.fill(shapes, held, DTYPES[self._call.dtype])
        self.mesh.world.synchronize()
        self._stale = True
        return time.perf_counter() - started

    def enter(self) -> None:
        """Wake vLLM, and give it the latest weights."""
        if self._asleep:
            self._free_cached_memory()
        if self._stale or self._asleep:
            self._ask("load", self.weights.descriptor, self.weights.entries)
        self._stale = self._asleep = False

    def leave(self) -> None:
        if self._sleeps and not self._asleep:
            self._ask("sleep")
            self._asleep = True

    def _free_cached_memory(self) -> None:
        """Return to the device what this process's allocator keeps, which vLLM could not use."""
        if (device := self.mesh.world.device).type != "cpu":
            gc.collect()
            torch.get_device_module(device).empty_cache()

    def generate(
        self, prompts: Sequence[Ids], seeds: Sequence[int], sampling: Sampling, width: int = 0
    ) -> tuple[Sequences, Tensor]:
        options = {
            "max_tokens": sampling.response_len,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            # A config may name an end token that its vocabulary lacks, which vLLM would refuse.
            "stop_token_ids": [t for t in sampling.stop_tokens if t < self._config.vocab_size],
        }
        watcher = sampling.watcher(prompts)
        plain = [[int(token) for token in prompt] for prompt in prompts]
        self._ask("submit", plain, list(seeds), options, watcher is not None)
        responses: list[list[int]] = [[] for _ in prompts]
        scores: list[list[float]] = [[] for _ in prompts]
        stopped: list[int] = []
        while news := self._ask("advance", stopped):
            stopped = []
            for row, tokens, log_probs in news:
                for token, log_prob in zip(tokens, log_probs, strict=True):
                    responses[row].append(token)
                    scores[row].append(log_prob)
                    if watcher and watcher.ends(row, token):
                        stopped.append(row)
                        break
        return as_batch(prompts, responses, [score for row in scores for score in row], width)

    def peak_bytes(self) -> int:
        """Return the most that vLLM has held on the device, which the rank's meter cannot see."""
        return int(self._ask("peak_bytes"))

    def close(self) -> None:
        if self._process:
            self._process.close()
        if self._folder:
            self._folder.cleanup()
        self.weights.close()

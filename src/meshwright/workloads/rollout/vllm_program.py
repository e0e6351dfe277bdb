"""The program that runs vLLM for one rank: `python vllm_program.py SOCKET PARENT`.

It runs in vLLM's environment, so it imports nothing of meshwright. It starts no server. The rank
calls the methods of `VllmWorker` over a socket that this process inherits, and that has no address.
vLLM's HTTP server would not do on a shared node: its key guards only /v1, /v2, /inference and
/cohere, and not /collective_rpc, /update_weights, /sleep or /reset_prefix_cache.
"""

import ctypes
import mmap
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from itertools import groupby
from math import prod
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1  # See prctl(2).
# Schedulers send these to every process of a job, while the rank still has a step to finish.
_JOB_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_LAYER = re.compile(r"(.*?\.\d+\.)?")

Progress = tuple[int, list[int], list[float]]
"""A response's row, and its new tokens with their log-probabilities."""


class VllmWorker:
    """One tensor-parallel rank of a vLLM engine, wholly in this process."""

    def start(self, options: dict[str, Any], store: str) -> None:
        """Build the engine without weights. The ranks of a replica meet in the file `store`."""
        import torch
        import transformers
        import vllm
        from vllm.model_executor.layers.logits_processor import LogitsProcessor
        from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

        # Left to itself, it would meet at a TCP port that is open on every interface.
        meeting = (f"file://{store}", int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]))
        ExecutorWithExternalLauncher._distributed_args = lambda _: meeting
        self._resident_bytes = _most_resident_bytes()
        arguments = vllm.EngineArgs(
            **options,
            distributed_executor_backend="external_launcher",
            load_format="dummy",
            skip_tokenizer_init=True,
            generation_config="vllm",
            logprobs_mode="raw_logprobs",
            disable_log_stats=True,
        )
        self._engine = vllm.LLMEngine.from_engine_args(arguments)
        (self._model,) = self._engine.apply_model(lambda model: model)
        config = transformers.AutoConfig.from_pretrained(options["model"])
        with torch.device("meta"):
            self._skeleton = transformers.AutoModelForCausalLM.from_config(config)
        self._asleep, self._temperature = False, 1.0
        heads = [part for part in self._model.modules() if isinstance(part, LogitsProcessor)]
        if len(heads) != 1:
            raise RuntimeError(f"expected one LogitsProcessor in the model, not {len(heads)}")
        heads[0].register_forward_hook(self._apply_temperature)

    def _apply_temperature(self, _head: Any, _inputs: Any, logits: Any) -> Any:
        # The trainer needs log-probabilities after the temperature, but before top-k and top-p.
        # vLLM's sampler gives them before all three or after all three.
        if logits is None or self._temperature in (0, 1):
            return logits
        return logits.float() / self._temperature

    def sleep(self) -> None:
        """Free the device memory of the weights and of the cache, until the next `load`."""
        self._engine.sleep(level=2)
        self._asleep = True

    def load(self, descriptor: int, entries: dict[str, Any]) -> None:
        """Take the weights from a `HostWeights` file, and forget what the old ones computed."""
        if self._asleep:
            self._engine.wake_up(tags=["weights"])
        loaded: list[set[str] | None] = []
        load_weights = self._model.load_weights

        def recording(weights: Any) -> set[str] | None:
            loaded.append(load_weights(weights))
            return loaded[-1]

        self._model.load_weights = recording
        try:
            weights = self._checkpoint(descriptor, entries)
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        finally:
            del self._model.load_weights
        # vLLM would only warn, and then generate from whatever that memory holds.
        names = {name for name, _ in self._model.named_parameters()}
        if loaded[0] is not None and (missing := names - loaded[0]):
            raise RuntimeError(f"the trainer has no weights for {', '.join(sorted(missing)[:3])}")
        self._repack_tied_head()
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache")

    def _repack_tied_head(self) -> None:
        """On a CPU a head multiplies by a packed copy, which vLLM does not renew if it is tied."""
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        seen = set()
        for part in self._model.modules():
            if isinstance(part, VocabParallelEmbedding) and part.weight.is_cpu:
                if part.weight.data_ptr() in seen:
                    part.quant_method.process_weights_after_loading(part)
                seen.add(part.weight.data_ptr())

    def _checkpoint(self, descriptor: int, entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the tensors as a checkpoint would hold them, converting one layer at a time."""
        import torch
        from transformers.core_model_loading import revert_weight_conversion

        memory = mmap.mmap(descriptor, 0)
        for _, names in groupby(entries, lambda name: _LAYER.findall(name)[0]):
            layer = {}
            for name in names:
                offset, shape, dtype = entries[name]
                kind, count = getattr(torch, dtype), prod(shape)
                flat = torch.frombuffer(memory, dtype=kind, count=count, offset=offset)
                layer[name] = flat.view(shape)
            yield from revert_weight_conversion(self._skeleton, layer).items()

    def submit(
        self, prompts: list[list[int]], seeds: list[int], sampling: dict[str, Any], stream: bool
    ) -> None:
        """Queue a response to each prompt. If `stream`, `advance` reports every token."""
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        self._temperature = sampling.pop("temperature")
        for row, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            parameters = SamplingParams(
                **sampling,
                temperature=1.0 if self._temperature else 0.0,
                seed=seed,
                logprobs=0,
                detokenize=False,
                # Only `stop_token_ids` then end a response, and none from the model's config.
                ignore_eos=True,
                output_kind=RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY,
            )
            self._engine.add_request(str(row), tokens_input(prompt), parameters)

    def advance(self, stopped: list[int]) -> list[Progress]:
        """Drop the `stopped` rows, and decode until there is news or no response is left."""
        engine = self._engine
        news: list[Progress] = []
        engine.abort_request([str(row) for row in stopped])
        while not news and engine.has_unfinished_requests():
            for result in engine.step():
                (output,) = result.outputs
                if output.finish_reason not in (None, "stop", "length"):
                    raise RuntimeError(f"vLLM gave up a response: {output.finish_reason}")
                tokens = list(output.token_ids)
                drawn = zip(output.logprobs or (), tokens, strict=True)
                scores = [candidates[token].logprob for candidates, token in drawn]
                news.append((int(result.request_id), tokens, scores))
        return news

    def peak_bytes(self) -> int:
        """Return the most that the engine has held on its device."""
        import torch

        if next(self._model.parameters()).is_cpu:
            return _most_resident_bytes() - self._resident_bytes
        return int(torch.accelerator.max_memory_allocated())


def _most_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(descriptor: str, parent: str) -> None:
    """Serve the rank's calls. Any exception ends the process, which the rank then reports."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != int(parent):
        return
    for name in _JOB_SIGNALS:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    # A CPU rank's memory_cap is measured from the rank's own size, and means nothing here.
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    rank, worker = Connection(int(descriptor)), VllmWorker()
    while True:
        method, arguments = rank.recv()
        rank.send(getattr(worker, method)(*arguments))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # An orderly exit could wait for vLLM's threads, or for peers that are stuck in a collective.
    sys.stderr.flush()
    os._exit(1)

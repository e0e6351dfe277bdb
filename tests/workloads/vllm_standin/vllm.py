"""A stand-in for the parts of vLLM that the rollout uses. `make check-vllm` runs the real one.

It decodes with transformers, spoils its weights in its sleep, and prints what it is asked to do.
"""

import json
import os
import sys
from types import SimpleNamespace

import torch
import transformers

for path in (
    "inputs",
    "sampling_params",
    "model_executor.layers.logits_processor",
    "model_executor.layers.vocab_parallel_embedding",
    "v1.executor.uniproc_executor",
):
    sys.modules[f"vllm.{path}"] = sys.modules[__name__]

EngineArgs = SamplingParams = SimpleNamespace
RequestOutputKind = SimpleNamespace(DELTA="delta", FINAL_ONLY="final")
tokens_input = list


class LogitsProcessor(torch.nn.Identity): ...


class VocabParallelEmbedding: ...


class ExecutorWithExternalLauncher: ...


class Model(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        config = transformers.AutoConfig.from_pretrained(folder)
        self.net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.head = LogitsProcessor()

    def load_weights(self, weights):
        weights = dict(weights)
        self.net.load_state_dict(weights, strict=False)
        return {f"net.{name}" for name in weights}


class LLMEngine:
    def __init__(self, arguments):
        print("start", json.dumps(vars(arguments) | {"env": dict(os.environ)}))
        self.model = Model(arguments.model).requires_grad_(False)
        self.requests, self.asleep, self.loads = {}, set(), 0

    @classmethod
    def from_engine_args(cls, arguments):
        return cls(arguments)

    def apply_model(self, function):
        return [function(self.model)]

    def sleep(self, level):
        print("do sleep")
        self.asleep = {"weights", "kv_cache"}
        for weight in self.model.parameters():
            weight.fill_(torch.nan)

    def wake_up(self, tags=("weights", "kv_cache")):
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs):
        print("do", method)
        assert "weights" not in self.asleep
        self.loads += 1
        if self.loads == int(os.environ.get("STANDIN_DIES_AT_LOAD", 0)):
            raise RuntimeError("the stand-in gives up")
        self.model.load_weights(kwargs["weights_iterator"])

    def reset_prefix_cache(self):
        print("do reset_prefix_cache")
        return True

    def add_request(self, name, prompt, sampling):
        self.requests[name] = (prompt, sampling, torch.Generator().manual_seed(sampling.seed), [])

    def abort_request(self, names):
        for name in names:
            self.requests.pop(name, None)

    def has_unfinished_requests(self):
        return bool(self.requests)

    def step(self):
        assert not self.asleep
        results = []
        for name, (prompt, sampling, generator, drawn) in list(self.requests.items()):
            ids = torch.tensor([prompt + [token for token, _ in drawn]])
            scores = self.model.head(self.model.net(ids).logits[0, -1]).log_softmax(-1)
            token = int(scores.exp().multinomial(1, generator=generator))
            drawn.append((token, {token: SimpleNamespace(logprob=float(scores[token]))}))
            ended = len(drawn) == sampling.max_tokens or token in sampling.stop_token_ids
            if ended:
                del self.requests[name]
            if (streams := sampling.output_kind == "delta") or ended:
                tokens, logprobs = zip(*(drawn[-1:] if streams else drawn), strict=True)
                output = SimpleNamespace(token_ids=tokens, logprobs=logprobs, finish_reason=None)
                results.append(SimpleNamespace(request_id=name, outputs=[output]))
        return results

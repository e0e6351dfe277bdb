"""The calls that an RL engine runs in its training processes: scoring and training."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from meshwright.base.units import GIB
from meshwright.cost.columns import Floats, total
from meshwright.cost.layouts import Layouts
from meshwright.cost.memory import CONTEXT_BYTES
from meshwright.cost.results import Estimates, Term
from meshwright.cost.rl.engines import RLTraits, is_colocated
from meshwright.cost.rl.passes import micro_batches, pass_terms
from meshwright.cost.rl.transfers import batch_seconds, host_copy_seconds, sync_terms
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call

IDLE_TRAINER_BYTES = 4 * GIB
"""What an idle trainer keeps besides its state: its context, communicators and workspaces."""


class PlainEstimator(Protocol):
    """Estimates a call as if it ran alone, under the traits of a framework."""

    def __call__(self, call: Call, layouts: Layouts, framework: str) -> Estimates: ...


def sleeps(call: Call, engine: RLTraits) -> bool:
    """Whether a trainer waits in host memory while other calls use its GPUs."""
    if call.offload_trainer is not None:
        return call.offload_trainer
    return engine.sleeps_when_colocated and is_colocated(call)


def phase_of(call: Call) -> str:
    """Return the phase of an RL step in which a call does its own work."""
    if call.kind == "generate":
        return "generate_s"
    if call.kind == "train":
        return "critic_train_s" if call.scalar_head else "train_s"
    if call.weights_from:
        return "critic_score_s" if call.scalar_head else "logprob_s"
    return "reward_s" if call.scalar_head else "reference_s"


@dataclass(frozen=True)
class TrainerCosts:
    """Prices calls in layouts that all have one backend. The terms have no fitted factor yet."""

    engine: RLTraits
    cluster: Cluster
    backend: str
    plain: PlainEstimator

    def estimate(self, call: Call, x: Layouts) -> Estimates:
        call = self._as_run(call)
        found = self._passes(call, x, phase_of(call))
        if call.kind == "train":
            return self._beside_server(
                call, self._trained(call, x, self._with_frozen_width(call, found))
            )
        if phase_of(call) == "reference_s":
            return self._reference(call, x, self._with_frozen_width(call, found))
        return found

    def _as_run(self, call: Call) -> Call:
        """Return the call with the engine's own choices in place of the options left open."""
        changes: dict[str, Any] = {}
        # A trainer builds its own layers, and converts a quantised checkpoint as it loads it.
        if self.engine.name and call.model.quantisation and phase_of(call) != "reward_s":
            changes["model"] = replace(call.model, quantisation=None)
        if self.engine.bf16_gradients and self.backend == "megatron" and not call.grad_dtype:
            changes["grad_dtype"] = "bf16"
        if call.packing is None:
            changes["packing"] = True
        elif not call.packing and self.engine.pads_to_caps:
            changes |= {"mean_prompt_len": 0, "mean_response_len": 0, "assumes_lengths": False}
            changes |= {"prompt_quantiles": "", "response_quantiles": ""}
        if phase_of(call) == "reference_s" and self.engine.reference == "swapped":
            changes["offload"] = True
        return replace(call, **changes)

    def _passes(self, call: Call, x: Layouts, phase: str) -> Estimates:
        found = self.plain(call, x, self.backend)
        batch_s = batch_seconds(call, self.engine)
        terms = pass_terms(call, self.cluster, x, found, phase, self.backend)
        terms.append(Term(phase, "batch_transfer", "rl_batch", self.backend, batch_s))
        return replace(found, terms=tuple(terms))

    def _with_frozen_width(self, call: Call, found: Estimates) -> Estimates:
        """Widen the frozen weights of an FSDP model that was loaded in fp32."""
        frozen = call.kind != "train" or (call.lora_rank and not call.qlora)
        if not (frozen and call.frozen_dtype == "fp32" and self.backend == "fsdp"):
            return found
        weights = found.memory_parts["weights"]
        return replace(
            found,
            static_bytes=found.static_bytes + np.minimum(found.static_bytes, weights),
            memory_parts=found.memory_parts | {"weights": 2 * weights},
            host_parts={
                name: size * (1 + (name == "weights")) for name, size in found.host_parts.items()
            },
        )

    def _trained(self, call: Call, x: Layouts, found: Estimates) -> Estimates:
        """Add what a training call does besides its updates: scoring, sleeping and weight sync."""
        terms, asleep = list(found.terms), sleeps(call, self.engine)
        weights = found.memory_parts["weights"]
        if not call.scalar_head:
            if call.recompute_logprobs is not False:
                terms += self._scoring_terms(call, x)
            terms += sync_terms(call, self.cluster, x, asleep * weights, self.backend)
            driver_s = batch_seconds(call, self.engine)
            terms.append(Term("other_s", "batch_transfer", "rl_driver", "", driver_s))
        if not asleep:
            return replace(found, terms=tuple(terms))
        # Gradients are freed, not copied.
        waiting = {name: found.memory_parts[name] for name in ("weights", "optimizer")}
        phase = phase_of(call) if self.engine.sleep_phase == "train_s" else self.engine.sleep_phase
        copy_s = 2 * host_copy_seconds(total(waiting), self.cluster)
        terms.append(Term(phase, "offload", "rl_sleep", self.backend, copy_s))
        host = {name: size + found.host_parts.get(name, 0.0) for name, size in waiting.items()}
        return replace(
            found,
            terms=tuple(terms),
            static_bytes=np.zeros(len(x)),
            host_parts=found.host_parts | host,
        )

    def _beside_server(self, call: Call, found: Estimates) -> Estimates:
        """Add what a colocated trainer and server, two processes on one GPU, leave each other."""
        if call.scalar_head or not (self.engine.name and is_colocated(call)):
            return found
        parts = found.memory_parts | {"buffers": found.memory_parts["buffers"] + CONTEXT_BYTES}
        static = np.minimum(found.static_bytes + IDLE_TRAINER_BYTES, total(parts))
        return replace(found, static_bytes=static, memory_parts=parts)

    def _scoring_terms(self, call: Call, x: Layouts) -> list[Term]:
        """Return the terms of the actor's forward pass over the samples, before it trains."""
        scoring = replace(call, kind="inference", minibatches=1, offload=False, mtp_layers=0)
        scoring = replace(scoring, offload_parameters=False, offload_activations=False)
        zeros = np.zeros(len(x), np.int64)
        x = replace(x, zero=3 * (x.zero == 3), recompute=zeros, recompute_layers=zeros)
        if call.logprob_micro_batch:
            scoring = replace(scoring, token_budget=0, micro_batch_in_tokens=False)
            x = replace(x, micro_batch=zeros + call.logprob_micro_batch)
        distinct, position = x.distinct()
        return [
            term._replace(seconds=_spread_out(term.seconds, position))
            for term in self._passes(scoring, distinct, "logprob_s").terms
        ]

    def _reference(self, call: Call, x: Layouts, found: Estimates) -> Estimates:
        kind, weights = self.engine.reference, found.memory_parts["weights"]
        zeros = np.zeros(len(x))
        if call.actor_has_adapters and self.engine.shares_lora_reference:
            parts = found.memory_parts | {"weights": zeros}
            return replace(found, static_bytes=zeros, memory_parts=parts, host_parts={})
        if kind == "own_process":
            parts = found.memory_parts | {"buffers": found.memory_parts["buffers"] + CONTEXT_BYTES}
            kept = zeros + (CONTEXT_BYTES if call.offload else total(parts))
            return replace(found, static_bytes=kept, memory_parts=parts)
        if kind == "streamed" and self.backend == "fsdp":
            rate = 1e9 * self.cluster.device.host_gb_per_s
            stream_s = micro_batches(call, x) * weights / rate
            term = Term("reference_s", "offload", "rl_streaming", self.backend, stream_s)
            return replace(
                found,
                terms=(*(each for each in found.terms if each.part != "offload"), term),
                static_bytes=zeros,
                memory_parts=found.memory_parts | {"weights": zeros},
                host_parts={"weights": weights},
            )
        if kind == "swapped":
            return replace(found, memory_parts=found.memory_parts | {"weights": zeros})
        return found


def _spread_out(seconds: Any, position: Any) -> Floats | float:
    return seconds[position] if isinstance(seconds, np.ndarray) else float(seconds)

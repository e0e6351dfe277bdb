"""Everything that an estimate depends on, as plain numbers."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshwright.cost.columns import Num, pick
from meshwright.cost.constants import Constants
from meshwright.cost.flops import tower_flops
from meshwright.cost.frameworks import Traits
from meshwright.spec.cluster import Cluster
from meshwright.spec.flow import Call
from meshwright.spec.model import Model

SELECTIVE, FULL = 1, 2


@dataclass(frozen=True)
class Shape:
    layers: Num
    moe_layers: Num
    hidden: Num
    heads: Num
    kv_heads: Num
    qk_dim: Num
    v_dim: Num
    ffn: Num
    mlp_inputs: Num
    """Matrices that lead into an MLP's activation: two if it is gated."""
    experts: Num
    top_k: Num
    expert_ffn: Num
    shared_ffn: Num
    latent: Num
    """Width of latent attention's down-projections, which tp does not split."""
    latent_cache: Num
    head_weights: Num
    """Attention weights that tp splits by head, where there is one set per head."""
    kv_weights: Num
    norms: Num
    qk_norm: Num
    vectors: Num
    """A layer's norms and biases."""
    embedding: Num
    outputs: Num
    """Logits per token."""
    output_weights: Num
    tied: Num
    window: Num
    window_share: Num
    encoder: Num
    tower_weights: Num
    tower_flops: Num
    tower_layers: Num
    tower_inputs: Num
    """Elements that enter one layer of the vision tower, per sequence."""

    @classmethod
    def of(cls, model: Model, scalar_head: bool = False) -> "Shape":
        mla, tower = bool(model.mla_kv_rank), model.vision
        latent = model.mla_q_rank + model.mla_kv_rank + model.mla_rope_dim
        kv_weights = 0 if mla else 2 * model.hidden * model.kv_heads * model.head_dim
        outputs = 1 if scalar_head else model.vocab / (model.fixed_seq_len or 1)
        return cls(
            layers=model.layers,
            moe_layers=model.moe_layers,
            hidden=model.hidden,
            heads=model.heads,
            kv_heads=model.heads if mla else model.kv_heads,
            qk_dim=model.qk_dim,
            v_dim=model.v_dim,
            ffn=model.ffn,
            mlp_inputs=1 + model.gated,
            experts=model.experts,
            top_k=model.top_k,
            expert_ffn=model.expert_ffn,
            shared_ffn=model.shared_experts * model.expert_ffn,
            latent=latent,
            latent_cache=model.mla_kv_rank + model.mla_rope_dim,
            head_weights=model.attention_matrices - kv_weights - model.hidden * latent,
            kv_weights=kv_weights,
            norms=model.architecture.norms,
            qk_norm=bool(model.architecture.qk_norm),
            vectors=model.attention_parameters - model.attention_matrices,
            embedding=model.embedding_parameters,
            outputs=outputs,
            output_weights=model.hidden if scalar_head else model.head_parameters,
            tied=model.tied_embeddings and not scalar_head,
            window=model.window,
            window_share=model.window_layers / model.layers,
            encoder=model.architecture.encoder,
            tower_weights=tower.parameters if tower else 0,
            tower_flops=tower_flops(model),
            tower_layers=tower.layers if tower else 0,
            tower_inputs=tower.patches * tower.hidden if tower else 0,
        )


@dataclass(frozen=True)
class Hardware:
    """One device's rates, per second, before any efficiency."""

    flops: Num
    fp8: Num
    """Whether the call's products run in fp8."""
    cores: Num
    newer_cores: Num
    memory_bytes: Num
    memory_rate: Num
    link_rate: Num
    network_rate: Num
    host_rate: Num
    node: Num
    domain: Num
    mesh: Num
    cpu: Num
    """Zero on an accelerator; on a CPU, the slots that take turns on a core."""

    @classmethod
    def of(cls, cluster: Cluster, dtype: str) -> "Hardware":
        device, node = cluster.device, cluster.gpus_per_node
        cpu = device.vendor == "cpu"
        tflops = (device.fp32_tflops if dtype == "fp32" else 0) or device.bf16_tflops
        gbps = cluster.network_gbps / node if cluster.network_gbps else device.network_gbps
        # CPU slots share their node's memory, and its cores once there are more slots than those.
        slots = min(cluster.gpus, node) if cpu else 1
        share = cpu_share(slots) if cpu else 1.0
        return cls(
            flops=1e12 * tflops * device.best_gemm * share,
            fp8=dtype == "fp8" and device.fp8_tflops > 0,
            cores=device.cores,
            newer_cores=device.vendor == "nvidia" and device.fp8_tflops > 0,
            memory_bytes=device.memory_bytes / slots,
            memory_rate=1e9 * device.memory_gb_per_s * share,
            link_rate=1e9 * device.link_gb_per_s * share,
            network_rate=1e9 * gbps / 8,
            host_rate=1e9 * device.host_gb_per_s,
            node=node,
            domain=max(device.domain, node),
            mesh=device.mesh,
            cpu=cpu / min(share, 1.0),
        )


def cpu_share(slots: int) -> float:
    """Return one slot's speed in cores. A lone rank has threads, which scale less than fully."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(1, int(stated)) if stated.isdecimal() else cpu_cores() if slots == 1 else 1
    cores = min(threads, cpu_cores() / slots)
    return float(cores**0.75 if cores > 1 else cores)


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Work:
    trains: Num
    sequences: Num
    """In one optimizer step, or in the whole of another call."""
    steps: Num
    seq_len: Num
    response_len: Num
    mean_response_len: Num
    size: Num
    """Bytes per element of weights and activations."""
    offload: Num
    borrowed: Num
    """Whether the weights are a passing copy of a training call's."""
    lora_rank: Num

    @classmethod
    def of(cls, call: Call) -> "Work":
        return cls(
            trains=call.kind == "train",
            sequences=call.global_batch / call.minibatches,
            steps=call.minibatches,
            seq_len=call.seq_len,
            response_len=call.response_len,
            mean_response_len=call.mean_response_len or call.response_len,
            size=4 if call.dtype == "fp32" else 2,
            offload=call.offload,
            borrowed=call.weights_from is not None,
            lora_rank=call.lora_rank,
        )


@dataclass(frozen=True)
class Degrees:
    """The columns of `Layouts`, as floats."""

    dp: Num
    tp: Num
    pp: Num
    vpp: Num
    cp: Num
    ep: Num
    zero: Num
    micro_batch: Num
    recompute: Num


@dataclass(frozen=True)
class Case:
    shape: Shape
    hardware: Hardware
    work: Work
    degrees: Degrees
    traits: Traits
    constants: Constants

    @cached_property
    def gpus(self) -> Num:
        x = self.degrees
        return x.dp * x.tp * x.pp * x.cp

    @cached_property
    def sequences(self) -> Num:
        """On the busiest data-parallel rank."""
        return np.ceil(self.work.sequences / self.degrees.dp)

    @cached_property
    def micro_batch(self) -> Num:
        return np.minimum(self.degrees.micro_batch, self.sequences)

    @cached_property
    def micro_batches(self) -> Num:
        return np.ceil(self.sequences / self.micro_batch)

    @cached_property
    def scored_share(self) -> Num:
        """Of a sequence's tokens, those that get logits."""
        work = self.work
        only = self.traits.scores_responses * work.response_len > 0
        return pick(only, work.response_len / work.seq_len, 1.0)

    @cached_property
    def fsdp(self) -> Num:
        return (self.degrees.zero == 3) | (self.traits.fsdp > 0)

    @cached_property
    def streams(self) -> Num:
        """Whether each layer's weights are gathered or cast for a pass, and freed after it."""
        x, work = self.degrees, self.work
        wrapped = self.traits.casts_by_layer * work.trains * ((x.dp > 1) | (work.size < 4)) > 0
        return ((x.zero == 3) | (wrapped & (x.zero == 0))) & (x.pp == 1)

    @cached_property
    def etp(self) -> Num:
        x = self.degrees
        return pick(self.traits.etp > 0, self.traits.etp, np.maximum(x.tp / x.ep, 1))

    @cached_property
    def stream_split(self) -> Num:
        """Over how many ranks the residual stream of one micro-batch is split, besides cp."""
        return pick(self.traits.sequence_parallel, self.degrees.tp, 1.0)

    @cached_property
    def kv_split(self) -> Num:
        return np.minimum(self.degrees.tp, self.shape.kv_heads)

    @cached_property
    def kv_width(self) -> Num:
        """A token's keys and values on one rank, in elements."""
        s = self.shape
        return s.kv_heads * (s.qk_dim + s.v_dim) / self.kv_split

    @cached_property
    def head_width(self) -> Num:
        """Likewise its queries and attention's output."""
        s = self.shape
        return s.heads * (s.qk_dim + s.v_dim) / self.degrees.tp

    @cached_property
    def attention_weights(self) -> Num:
        s = self.shape
        return s.head_weights / self.degrees.tp + s.kv_weights / self.kv_split + s.hidden * s.latent

    @cached_property
    def memory_rate(self) -> Num:
        return self.hardware.memory_rate * self.constants.memory

    @cached_property
    def flop_rate(self) -> Num:
        return self.hardware.flops * self.constants.gemm

    @cached_property
    def replicas(self) -> Num:
        """Ranks that hold the same dense weights, or shards of them."""
        return self.degrees.dp * self.degrees.cp

    @cached_property
    def expert_replicas(self) -> Num:
        return np.maximum(self.replicas * self.degrees.tp / (self.degrees.ep * self.etp), 1)

    def shards(self, replicas: Num) -> Num:
        """Return over how many of its replicas ZeRO shards a weight."""
        group = self.traits.fsdp_group
        return pick(group > 0, np.minimum(group, replicas), replicas)

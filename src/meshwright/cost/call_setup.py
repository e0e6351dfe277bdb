"""The inputs of the cost formulas, as numbers or arrays: model, hardware, work and layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import hypot, sqrt
from operator import attrgetter
from typing import Any

import numpy as np

from meshwright.cost.columns import Flag, Num, pick, some, to_columns
from meshwright.cost.frameworks import Traits
from meshwright.cost.length_tables import LengthTables, length_tables
from meshwright.cost.stages import ModelParts, Stage
from meshwright.cost.widths import FULL_WIDTH, Widths, widths_of
from meshwright.spec.cluster import Cluster
from meshwright.spec.cost_constants import Constants
from meshwright.spec.declaration import options_of, values_of
from meshwright.spec.flow import Call
from meshwright.spec.layers.interface import ExpertRouting, LayerShard, RankConfig
from meshwright.spec.layout import LayoutKeys
from meshwright.spec.lengths import Lengths
from meshwright.spec.multi_token import trained_mtp_layers
from meshwright.spec.options import CallOptions, CallSizes

SELECTIVE, FULL = 1, 2
"""Values of `FloatLayouts.recompute`."""
FP32_BYTES, BF16_BYTES = 4, 2
LENGTH_DEVIATIONS = 3
"""How far the fullest packed micro-batch lies above the mean one, in standard deviations."""
LEAST_CHUNK_TOKENS = 256
# Ada and the consumer Blackwell chips have fp8, but the same kind of tensor core as Ampere.
_ASYNCHRONOUS_CHIPS = ("hopper", "blackwell")


@dataclass(frozen=True)
class Hardware:
    """One device's rates, per second, before any efficiency."""

    flops: Num
    fp8: Num
    """Whether the call's products run in fp8."""
    fp8_speedup: Num
    """The fp8 peak over the bf16 peak."""
    cores: Num
    watts: Num
    fuses_accumulation: Num
    """Whether it has the kernel that adds a weight's gradient to the step's as it is made."""
    newer_cores: Num
    """Whether it has the asynchronous tensor cores that portable kernels underuse."""
    fp8_any_layout: Num
    """Whether its fp8 products can read a matrix as its transpose, as Blackwell's do."""
    memory_bytes: Num
    memory_rate: Num
    link_rate: Num
    bridged: Num
    """Consecutive devices that share the faster `bridge_rate`."""
    bridge_rate: Num
    network_rate: Num
    host_rate: Num
    node: Num
    """Devices in a node."""
    domain: Num
    """Devices in one scale-up domain (NVLink or its like)."""
    mesh: Num
    cpu: Num
    """Zero on an accelerator; on a CPU, the slots that take turns on a core."""

    @classmethod
    def of(cls, cluster: Cluster, dtype: str) -> "Hardware":
        device, node = cluster.device, cluster.gpus_per_node
        cpu = device.vendor == "cpu"
        tflops = (device.fp32_tflops if dtype == "fp32" else 0) or device.bf16_tflops
        link_gb_per_s = device.link_gb_per_s if device.peer_to_peer else device.link_gb_per_s / 2
        scale = cluster.speed_scale
        return cls(
            flops=1e12 * tflops * device.best_gemm * scale,
            fp8=dtype == "fp8" and device.fp8_tflops > 0,
            fp8_speedup=round(device.fp8_tflops / device.bf16_tflops, 1) or 1.0,
            watts=device.watts or np.inf,
            fuses_accumulation=device.vendor in ("nvidia", "amd"),
            cores=device.cores,
            newer_cores=device.chip in _ASYNCHRONOUS_CHIPS,
            fp8_any_layout=device.chip == "blackwell",
            memory_bytes=device.memory_bytes / cluster.sharing_slots,
            memory_rate=1e9 * device.memory_gb_per_s * scale,
            link_rate=1e9 * link_gb_per_s * scale,
            bridged=device.bridged,
            bridge_rate=1e9 * device.bridge_gb_per_s,
            network_rate=1e9 * (cluster.node_network_gbps / node) / 8,
            host_rate=1e9 * device.host_gb_per_s,
            node=node,
            domain=max(device.domain, node),
            mesh=device.mesh,
            cpu=cpu / min(scale, 1.0),
        )


@dataclass(frozen=True)
class CallWork(CallOptions, CallSizes):
    """The work of a call, which does not depend on its layout.

    It has the call's options under their own names. Where the runs of a table differ in one, that
    field too holds a column, so formulas branch on it with `pick`, and never with `if`.
    """

    trains: Num
    sequences: Num
    """Sequences per optimizer step, or per call if it does not train."""
    seq_len: Num
    response_len: Num
    mean_tokens: Num
    """The mean length of a sequence without its padding."""
    deviation_tokens: Num
    """The standard deviation of that length."""
    cautious_mean_tokens: Num
    """The mean length that memory allows for."""
    itemsize: Num
    """Bytes per element of weights and activations."""
    borrowed: Num
    """Whether the weights are a temporary copy, resharded from a training call."""
    is_lora_base: Num
    wants_whole_logits: Num
    """Whether the job switches `fused_loss` off, rather than leaving it to the framework."""
    responses: Lengths
    samples_per_prompt: Num
    in_flight: Num
    fp8_rollout: Num
    """Whether it generates with weights and products in fp8."""
    widths: Widths = FULL_WIDTH
    fused_loss: bool = field(default=False, kw_only=True)
    """Never None here: a loss is fused only where the job or its engine says so."""

    @classmethod
    def of(cls, call: Call) -> "CallWork":
        return cls(**values_of(CallOptions, call) | values_of(CallSizes, call) | _derived(call))

    @classmethod
    def stacked(cls, calls: Sequence[Call]) -> "CallWork":
        """Return the work of many calls as columns, without building a record for each."""
        names = [each.name for each in (*options_of(CallOptions), *options_of(CallSizes))]
        derived = [_derived(call) for call in calls]
        values = dict(zip(names, zip(*map(attrgetter(*names), calls), strict=True), strict=True))
        values |= zip(derived[0], zip(*map(dict.values, derived), strict=True), strict=True)
        return cls(**{name: to_columns(column) for name, column in values.items()})


def _derived(call: Call) -> dict[str, Any]:
    """Return the fields of `CallWork` that are not simply the call's options."""
    itemsize = FP32_BYTES if call.dtype == "fp32" else BF16_BYTES
    responses = call.response_lengths
    return {
        "mean_response_len": responses.mean,
        "recompute_modules": (),  # A list makes no column; `Traits.modules` has it.
        "mtp_layers": trained_mtp_layers(call),
        "fused_loss": bool(call.fused_loss),
        "mean_tokens": call.mean_tokens,
        "cautious_mean_tokens": call.cautious_mean_tokens,
        "deviation_tokens": _deviation_tokens(call),
        "trains": call.kind == "train",
        "sequences": call.global_batch / call.minibatches,
        "seq_len": call.seq_len,
        "response_len": call.response_len,
        "itemsize": itemsize,
        "widths": widths_of(call, itemsize),
        "borrowed": call.weights_from is not None,
        "wants_whole_logits": call.fused_loss is False,
        "is_lora_base": call.is_lora_base,
        "responses": responses,
        "samples_per_prompt": call.samples_per_prompt,
        "in_flight": call.in_flight,
        "fp8_rollout": call.generates_in == "fp8",
    }


def _deviation_tokens(call: Call) -> float:
    if mean := call.mean_seq_len:
        # The lengths of a data set are taken as exponential, as far as their limit leaves room.
        return sqrt(mean * min(mean, call.seq_len - mean))
    return hypot(call.prompt_lengths.deviation, call.response_lengths.deviation)


@dataclass(frozen=True)
class FloatLayouts(LayoutKeys[Num, Num]):
    """The columns of `Layouts`, as floats."""


@dataclass(frozen=True)
class CallSetup:
    """A call, its cluster and its layout, or arrays of them. Formulas: x is layout, k constants."""

    model: ModelParts
    stages: tuple[Stage, ...]
    """The pipeline's `critical_stages`."""
    hardware: Hardware
    work: CallWork
    layout: FloatLayouts
    traits: Traits
    constants: Constants

    @cached_property
    def gpus(self) -> Num:
        x = self.layout
        return x.dp * x.tp * x.pp * x.cp

    @cached_property
    def sequences(self) -> Num:
        """The sequences per step on the busiest data-parallel rank."""
        return np.ceil(self.work.sequences / self.layout.dp)

    @cached_property
    def micro_batch(self) -> Num:
        """The sequences in a micro-batch: under a token budget, on average."""
        work, size = self.work, self.layout.micro_batch
        if some(work.token_budget):
            budgeted = np.maximum(work.token_budget * self.layout.cp / work.mean_tokens, 1)
            size = pick(work.token_budget, budgeted, size)
        return np.minimum(size, self.sequences)

    @cached_property
    def most_running(self) -> Num:
        """The most sequences that a rank generates at once, if its cache has the room."""
        return np.minimum(self.layout.micro_batch, self.offered)

    @cached_property
    def offered(self) -> Num:
        """The sequences that a rank is given to generate at once."""
        in_flight = self.work.in_flight
        return pick(in_flight, np.ceil(in_flight / self.layout.dp), self.sequences)

    @cached_property
    def responses(self) -> LengthTables:
        return length_tables(self.work.responses)

    @cached_property
    def mean_prompt_len(self) -> Num:
        return np.maximum(self.work.mean_tokens - self.work.mean_response_len, 1)

    @cached_property
    def most_tokens(self) -> Num:
        """The tokens that one rank holds of its fullest micro-batch."""
        work, cp = self.work, self.layout.cp
        tokens = self.micro_batch * work.seq_len
        if some(self.traits.padding_free):
            # One sequence has the full length, and the others are longer than usual.
            others = pick(work.token_budget, self.sequences, self.micro_batch) - 1
            excess = LENGTH_DEVIATIONS * work.deviation_tokens * np.sqrt(others)
            rest = np.minimum(others * work.cautious_mean_tokens + excess, others * work.seq_len)
            most = pick(work.token_budget, work.token_budget * cp, np.inf)
            packed = np.minimum(work.seq_len + rest, np.maximum(most, work.seq_len))
            tokens = pick(self.traits.padding_free, packed, tokens)
        return tokens / cp

    @cached_property
    def computed_len(self) -> Num:
        """The mean tokens that are computed for a sequence, with any padding."""
        work = self.work
        if not some(self.traits.pads_batches):
            return work.mean_tokens
        longest = work.mean_tokens + work.deviation_tokens * np.log(self.micro_batch)
        return pick(self.traits.pads_batches, np.minimum(longest, work.seq_len), work.mean_tokens)

    @cached_property
    def fuses_loss(self) -> Num:
        by_default = self.traits.loss_chunk_tokens * (1 - self.work.wants_whole_logits)
        return 1.0 * (self.work.fused_loss + by_default > 0)

    def loss_chunks(self, tokens: Num) -> Num:
        """Return the number of chunks in which a fused loss takes so many tokens."""
        # Liger's rule: a chunk's logits are as large as the hidden states of all tokens.
        widening = self.model.head.outputs_per_token / self.model.hidden
        by_size: Num = np.maximum(np.minimum(widening, tokens / LEAST_CHUNK_TOKENS), 1)
        if some(size := self.traits.loss_chunk_tokens):
            by_size = pick(size, np.maximum(tokens / np.maximum(size, 1), 1), by_size)
        return pick(self.traits.loss_chunks, self.traits.loss_chunks, by_size)

    @cached_property
    def optimizer_on_host(self) -> Num:
        """Whether the optimizer is offloaded. A CPU has no other memory to offload to."""
        return self.work.offload * self.work.trains * (1.0 * (self.hardware.cpu == 0))

    @cached_property
    def weights_on_host(self) -> Num:
        """PyTorch's FSDP cannot offload an optimizer without its weights and gradients."""
        return self.optimizer_on_host * np.maximum(self.work.offload_parameters, self.traits.fsdp)

    @cached_property
    def gradients_on_host(self) -> Num:
        return self.optimizer_on_host * (self.fsdp | (self.layout.zero > 1))

    @cached_property
    def activations_on_host(self) -> Num:
        return self.work.offload_activations * (1.0 * (self.hardware.cpu == 0))

    @cached_property
    def micro_batches(self) -> Num:
        return np.ceil(self.sequences / self.micro_batch)

    @cached_property
    def recomputed(self) -> Num:
        """The share of a stage's blocks that are recomputed whole."""
        x = self.layout
        share = (x.recompute == FULL) * self.traits.recomputed
        if not some(x.recompute_layers):
            return share
        chunk = np.ceil(self.model.depth / (x.pp * x.vpp))
        return share * pick(x.recompute_layers, np.minimum(x.recompute_layers / chunk, 1), 1.0)

    @cached_property
    def graphed(self) -> Num:
        """Whether CUDA graphs are used. They cannot hold recomputed or offloaded layers."""
        x, traits = self.layout, self.traits
        if not some(traits.training_graphs * self.work.trains):
            return 0.0
        repeats = (x.recompute == FULL) | ((x.recompute == SELECTIVE) * traits.modules.moe > 0)
        possible = pick(repeats | (x.zero == 3), 0.0, 1.0 - self.work.offload_activations)
        return traits.training_graphs * self.work.trains * possible

    @cached_property
    def overlaps_ep(self) -> Num:
        """Whether forward and backward passes run in pairs, which a plain pipeline cannot do."""
        x, traits = self.layout, self.traits
        if not some(traits.ep_overlap * self.work.trains):
            return 0.0
        repeats = (x.recompute == SELECTIVE) * traits.modules.moe > 0
        paired = (x.ep > 1) & ((x.pp == 1) | (x.vpp > 1)) & (x.zero < 3)
        return traits.ep_overlap * self.work.trains * pick(repeats, 0.0, 1.0 * paired)

    @cached_property
    def fp8_transposes(self) -> Num:
        """Whether an fp8 tensor needs a second, transposed copy for the backward pass."""
        traits = self.traits
        return 1.0 - self.hardware.fp8_any_layout * traits.fp8_by_tensor * traits.fp8_storage

    def expert_overload(self, routing: ExpertRouting) -> Num:
        """Return the share by which the busiest rank's experts get more tokens than the mean.

        A rank's load is the mean of its experts', and the largest of n normal draws is about
        sqrt(2 ln n) deviations above their mean.
        """
        if not some(self.work.expert_imbalance * self.work.trains):
            return 0.0
        ep = self.layout.ep
        spread = self.work.expert_imbalance * np.sqrt(2 * np.log(ep) * ep / routing.experts)
        most = np.minimum(ep, routing.experts / routing.top_k) - 1
        overload: Num = self.work.trains * np.minimum(spread, most)
        return overload

    @cached_property
    def scored_share(self) -> Num:
        """The share of a sequence's tokens for which logits are computed."""
        work = self.work
        only = self.traits.scores_responses * work.response_len > 0
        return pick(only, work.response_len / work.seq_len, 1.0)

    @cached_property
    def fsdp(self) -> Flag:
        return (self.layout.zero == 3) | (self.traits.fsdp > 0)

    @cached_property
    def gathers_by_layer(self) -> Flag:
        """Whether each layer's weights are gathered or cast for a pass, and freed after it."""
        x, work = self.layout, self.work
        casts = (x.dp > 1) | (work.itemsize < FP32_BYTES)
        # A frozen base is held in the narrow type already.
        casts = casts & ((work.lora_rank == 0) | (self.optimizer_on_host > 0))
        wrapped = self.traits.casts_by_layer * work.trains * casts > 0
        return ((x.zero == 3) | (wrapped & (x.zero == 0))) & (x.pp == 1)

    @cached_property
    def etp(self) -> Num:
        """Ranks over which each expert is split."""
        x = self.layout
        return pick(self.traits.etp > 0, self.traits.etp, np.maximum(x.tp / x.ep, 1))

    @cached_property
    def stream_width(self) -> Num:
        """Elements of the residual stream that a rank has for each token."""
        return self.model.hidden / pick(self.traits.sequence_parallel, self.layout.tp, 1.0)

    @cached_property
    def rank(self) -> RankConfig:
        x, traits = self.layout, self.traits
        input_scale = pick(self.hardware.fp8 * traits.fp8_storage, 0.5, 1.0)
        saving = traits.eager, traits.saves_activation, traits.repeats_kv
        transformers_code = traits.transformers_code
        if some(traits.transformers_at_zero3):
            at_zero3 = traits.transformers_at_zero3 * (x.zero == 3)
            transformers_code = pick(at_zero3, 1.0, transformers_code)
        return RankConfig(x.tp, x.ep, self.etp, input_scale, *saving, transformers_code)

    @cached_property
    def shards(self) -> list[LayerShard]:
        """One rank's part of each of the model's distinct layers."""
        return [layer.shard(self.rank) for layer in self.model.layers]

    @property
    def has_experts(self) -> bool:
        return any(shard.routing for shard in self.shards)

    @cached_property
    def memory_rate(self) -> Num:
        return self.hardware.memory_rate * self.constants.memory

    @cached_property
    def flop_rate(self) -> Num:
        return self.sustained(self.hardware.flops, self.constants.flop_j)

    def sustained(self, rate: Num, flop_j: Num) -> Num:
        """Return what a long job keeps of the `rate` that a product reaches in a short burst.

        Past the power limit the clock falls, with about the square root of the power.
        """
        clock = np.sqrt(np.minimum(self.hardware.watts / (rate * flop_j), 1))
        kept: Num = rate * clock * self.constants.gemm
        return kept

    @cached_property
    def replicas(self) -> Num:
        """Ranks that hold the same dense weights, or shards of them."""
        return self.layout.dp * self.layout.cp

    @cached_property
    def expert_replicas(self) -> Num:
        return np.maximum(self.replicas * self.layout.tp / (self.layout.ep * self.etp), 1)

    def zero_shards(self, replicas: Num) -> Num:
        """Return the size of the group over which ZeRO shards a weight with so many replicas."""
        group = self.layout.fsdp_group
        if not some(group):
            return replicas
        # Experts are spread within a group, which leaves fewer of its ranks to shard each one.
        within = np.maximum(replicas * np.minimum(group / self.replicas, 1), 1)
        return pick(group > 0, within, replicas)

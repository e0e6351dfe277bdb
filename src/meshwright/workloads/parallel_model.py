"""One rank's shard of a Hugging Face model, under FSDP2 and tensor parallelism."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from meshwright.cost.frameworks import LOSS_CHUNK_TOKENS
from meshwright.engines.builtin.settings import LoraSettings
from meshwright.spec.flow import Call
from meshwright.spec.placement import Placement
from meshwright.workloads import linear, tensor_parallel
from meshwright.workloads.attention import Attend, Causal
from meshwright.workloads.chunked_loss import ChunkedHead, TokenLoss
from meshwright.workloads.lora import Adapters, MergedWeights, base_name
from meshwright.workloads.models import blocks_of, initialize, open_model, seed_of
from meshwright.workloads.sequences import Packed, Sequences
from meshwright.workloads.shards import ParameterShape, rows_in_slice
from meshwright.workloads.world import CallMesh

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_Head = Callable[[Tensor, Tensor], Any]


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, sharing its memory."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def weights_placement(call: Call, placement: Placement) -> Placement:
    """Return how a call's `weights` are spread. FSDP leaves a frozen base whole below ZeRO 3."""
    if call.kind == "train" and call.lora_rank and not call.offload and placement.layout.zero < 3:
        return replace(placement, layout=replace(placement.layout, zero=0))
    return placement


class _Root(nn.Module):
    """Applies a model's head only where its output is wanted."""

    def __init__(self, model: Any, call: Call) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(
        self, inputs: Tensor, picks: Tensor | None = None, head: _Head | None = None, **options: Any
    ) -> Any:
        """Return the head's outputs, or what `head` makes of the hidden states and its weight."""
        if self._call.model.architecture.encoder:
            return self.model(inputs).logits
        if not (head or self._call.scalar_head):
            keep = 0 if picks is None else picks
            return self.model(inputs, use_cache=False, logits_to_keep=keep, **options).logits
        hidden = self.model.base_model(inputs, use_cache=False, **options).last_hidden_state
        hidden = hidden if picks is None else hidden[:, picks]
        if head:
            return head(hidden.flatten(0, 1), self.model.get_output_embeddings().weight)
        return self.model.score(hidden)


class ParallelModel:
    """The model of one call. It holds what it trains in fp32, and all else in the call's dtype.

    `shapes`, `parameters` and `parts` cover what is trained, or all of a frozen model.
    `weight_shapes` and `weights` give the whole model, with any adapters merged into it.
    """

    def __init__(
        self, call: Call, mesh: CallMesh, seed: int = 0, lora: LoraSettings | None = None
    ) -> None:
        self.call, self.mesh, self.device = call, mesh, mesh.world.device
        self.dtype = DTYPES[call.dtype]
        trains = call.kind == "train"
        self._offloads = call.offload and self.device.type != "cpu"
        # FSDP also casts and offloads a trainer's weights. A plain fp32 replica needs none of it.
        shards = mesh.layout.zero > 0 and mesh.layout.dp > 1
        self.uses_fsdp = shards or (trains and (self.dtype != torch.float32 or self._offloads))
        self.model = open_model(call, trained=trains or call.weights_from is not None)
        self.model.eval().requires_grad_(trains)
        self.weight_shapes = parameter_shapes(self.model)
        self.adapters: Adapters | None = None
        if trains and call.lora_rank:
            self.adapters = Adapters(self.model, call, lora or LoraSettings())
        shapes = parameter_shapes(self.model)
        self.root: Any = _Root(self.model, call)
        self._released: list[tuple[torch.UntypedStorage, int]] = []
        self._place(seed)
        # While it computes, FSDP swaps these for gathered copies.
        self._all: dict[str, nn.Parameter] = dict(self.model.named_parameters())
        self.parameters = {
            name: weight for name, weight in self._all.items() if weight.requires_grad or not trains
        }
        self.shapes = {name: shapes[name] for name in self.parameters}

    def _place(self, seed: int) -> None:
        """Load, split and shard layer by layer, so that no device ever holds the whole model."""
        blocks = blocks_of(self.model)
        in_blocks = {part for block in blocks for part in block.modules()}
        rest = [part for part in self.model.modules() if part not in in_blocks]
        paths = {part: path for path, part in self.model.named_modules()}
        # All language models share a seed, so that a fresh reference equals the fresh actor.
        name = self.call.weights if self.call.scalar_head else ""
        if self.device.type == "cpu":
            linear.use_in(self.model)
        if self.mesh.layout.tp > 1:
            tensor_parallel.add_collectives(self.model, self.mesh)
        fsdp_mesh = self.mesh.fsdp_mesh() if self.uses_fsdp else None
        for index, unit in enumerate([*blocks, self.root]):
            parts = rest if unit is self.root else list(unit.modules())
            if not self.call.model.source:
                fresh = self.adapters.base_parts(parts) if self.adapters else parts
                initialize(self.model, fresh, self.device, seed_of(seed, name, index))
            if self.adapters:
                self.adapters.initialize(parts, seed_of(seed, name))
            self._keep_slices({paths[part]: part for part in parts})
            if unit is not self.root and self.mesh.layout.recompute == "full":
                _checkpoint_activations(unit)
            if fsdp_mesh is not None:
                fully_shard(unit, mesh=fsdp_mesh, **self._fsdp_options(unit))

    def _keep_slices(self, parts: dict[str, nn.Module]) -> None:
        """Replace each parameter with a copy of this rank's tensor-parallel slice."""
        taken = set()
        for path, part in parts.items():
            for name, weight in part.named_parameters(recurse=False):
                if weight in taken:
                    continue
                taken.add(weight)
                dim = tensor_parallel.split_dim(f"{path}.{name}")
                value = weight.data
                if dim is not None:
                    value = value.chunk(self.mesh.layout.tp, dim)[self.mesh.tp_rank]
                dtype = torch.float32 if weight.requires_grad else self.dtype
                weight.data = torch.empty(value.shape, dtype=dtype, device=self.device).copy_(value)
            for name, buffer in part.named_buffers(recurse=False):
                setattr(part, name, buffer.to(self.device, copy=True))

    def _fsdp_options(self, unit: nn.Module) -> dict[str, Any]:
        # A trainer's root would be gathered again at once, for the backward pass.
        keeps = self.call.kind == "train" and (unit is self.root or self.mesh.layout.zero == 2)
        # Inputs keep their types: some models pass rotary angles in fp32 on purpose.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {"reshard_after_forward": not keeps, "mp_policy": precision}
        spread = weights_placement(self.call, self.mesh.placement).layout
        if self.adapters and not self._offloads and not (spread.zero and spread.dp > 1):
            options["ignored_params"] = {
                each for each in unit.parameters() if not each.requires_grad
            }
        return options | ({"offload_policy": CPUOffloadPolicy()} if self._offloads else {})

    def parts(self) -> dict[str, Tensor]:
        """Return this rank's part of each parameter."""
        return {name: local(weight) for name, weight in self.parameters.items()}

    def weights(self) -> Mapping[str, Tensor]:
        """Return this rank's shards under `weights_placement`. All the call's ranks must ask."""
        if self.adapters is None:
            return self.parts()
        place, rank = weights_placement(self.call, self.mesh.placement), self.mesh.world.rank
        rows = {name: rows_in_slice(each, place, rank) for name, each in self.weight_shapes.items()}
        base = {base_name(name): local(weight) for name, weight in self._all.items()}
        trained = self._trained_with_all_rows()
        # A critic's head is trained itself, and may be sharded where the base is not.
        base |= {name: trained[name][rows[name]] for name in trained.keys() & rows.keys()}
        return MergedWeights(self.adapters, {name: base[name] for name in rows}, rows, trained)

    def _trained_with_all_rows(self) -> dict[str, Tensor]:
        """Gather the trained parameters over the data-parallel ranks, in one collective."""
        mesh, parts = self.mesh, self.parts()
        if not (mesh.layout.zero and mesh.layout.dp > 1):
            return {name: part.to(self.device) for name, part in parts.items()}
        sizes = [weight.numel() for weight in self.parameters.values()]
        flat, whole = torch.zeros(sum(sizes), device=self.device), {}
        for (name, weight), values in zip(self.parameters.items(), flat.split(sizes), strict=True):
            whole[name] = values.view(weight.shape)
            rows = rows_in_slice(self.shapes[name], mesh.placement, mesh.world.rank)
            whole[name][rows] = parts[name]
        dist.all_reduce(flat, group=mesh.dp_group)
        return whole

    def base_for(self, call: Call, mesh: CallMesh) -> "ParallelModel":
        """Return the model of a frozen call on the same shards: this one without its adapters."""
        base = copy(self)
        base.call, base.mesh = call, mesh
        return base

    def share_weights_of(self, other: "ParallelModel") -> None:
        """Use the weights of `other`, which has the same shards and dtype, without a copy."""
        for name, part in other.parts().items():
            self.parameters[name].data = part

    def release(self) -> None:
        """Free the weights, until `allocate` makes room for new ones."""
        # FSDP pads its parts, so a storage may be larger than its tensor.
        storages = [part.untyped_storage() for part in self.parts().values()]
        self._released = [(storage, storage.nbytes()) for storage in storages]
        for storage in storages:
            storage.resize_(0)

    def allocate(self) -> None:
        for storage, size in self._released:
            storage.resize_(size)

    def set_idle(self, idle: bool) -> None:
        """Move an offloaded frozen model to the host after its call, or back before the next."""
        if self.adapters:
            if idle and self.uses_fsdp:
                # A trainer's root stays gathered for a backward pass, which a reference has not.
                self.root.reshard()
        elif self._offloads and not self.uses_fsdp:
            self.model.to("cpu" if idle else self.device)

    def run(self, ids: Tensor, positions: Tensor, picks: Tensor | None, attend: Attend) -> Tensor:
        """Return the logits at `picks`, or at all tokens. They are split over tp."""
        outputs: Tensor = self.root(ids, picks, position_ids=positions, attend=attend)
        return outputs.flatten(0, 1)

    def _pass(self, batch: Sequences, head: _Head | None = None, *, last_only: bool = False) -> Any:
        packed = Packed(batch, self.device, last_only=last_only)
        # In plain text every position is wanted, and selecting them would only cost a copy.
        picks = None if len(packed.picks) == packed.ids.numel() and packed.dense else packed.picks
        options = {"position_ids": packed.positions, "attend": Causal(packed)}
        adapters = self.adapters if self.call.kind != "train" else None
        with adapters.switched_off() if adapters else nullcontext():
            return self.root(packed.ids, picks, head, **options)

    def _head(self, batch: Sequences, temperature: float) -> ChunkedHead:
        targets = batch.tokens[batch.mask].to(self.device)
        size = max(1, len(targets)) if self.call.fused_loss is False else LOSS_CHUNK_TOKENS
        return ChunkedHead(targets, self.model.config, temperature, self.mesh, size)

    def token_scores(self, batch: Sequences, temperature: float = 1.0) -> Tensor:
        """Return each response token's log-probability, or a critic's value just before it."""
        if self.call.scalar_head:
            scores: Tensor = self._pass(batch).flatten().float()
        else:
            scores = self._pass(batch, self._head(batch, temperature).log_probs)
        mask = batch.mask.to(self.device)
        return scores.new_zeros(mask.shape).masked_scatter(mask, scores)

    def token_loss(
        self, batch: Sequences, loss_of: TokenLoss, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the sum of the response tokens' losses, and their log-probabilities in one row.

        This is faster than a loss on `token_scores`, but each token's must depend on it alone.
        """
        head = partial(self._head(batch, temperature).loss, loss_of=loss_of)
        total, scores = self._pass(batch, head)
        return total, scores

    def cross_entropy(self, batch: Sequences) -> Tensor:
        """Return the sum over the response tokens."""
        return self.token_loss(batch, lambda scores, _: -scores)[0]

    def rewards(self, batch: Sequences) -> Tensor:
        """Return a reward model's score at the last token of each sequence."""
        scores: Tensor = self._pass(batch, last_only=True)
        return scores.flatten().float()


def parameter_shapes(model: nn.Module) -> dict[str, ParameterShape]:
    return {
        name: ParameterShape(tuple(weight.shape), tensor_parallel.split_dim(name))
        for name, weight in model.named_parameters()
    }


def _checkpoint_activations(block: Any) -> None:
    # Inside FSDP's hooks, so that the second pass gathers nothing.
    forward = block.forward

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    block.forward = recomputed

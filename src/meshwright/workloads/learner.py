"""Training a model in any layout: gradient accumulation, clipping and AdamW."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from meshwright.base.errors import MeshwrightError
from meshwright.engines.builtin.settings import CommonSettings
from meshwright.workloads.models import seed_of
from meshwright.workloads.parallel_model import ParallelModel, local
from meshwright.workloads.shards import owns
from meshwright.workloads.tensor_parallel import has_partial_gradient

Objective = Callable[[Tensor], dict[str, Tensor]]
"""Maps the rows of a micro-batch to their share of the batch's `loss` and of other metrics."""


class Learner:
    def __init__(self, net: ParallelModel, settings: CommonSettings) -> None:
        self.net, self.mesh, self.settings = net, net.mesh, settings
        self.updates = 0
        self._moments = {
            kind: {name: torch.zeros_like(part) for name, part in net.parts().items()}
            for kind in ("exp_avg", "exp_avg_sq")
        }
        rank, placement = self.mesh.world.rank, self.mesh.placement
        self.owned = [name for name, whole in net.shapes.items() if owns(whole, placement, rank)]
        """The parameters whose shard this rank saves and counts in the norm, among its replicas."""

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Return this rank's shards of the weights and AdamW's moments, by kind and parameter."""
        return {"weight": self.net.parts(), **self._moments}

    def update(self, batch: Tensor, objective: Objective, lr: float) -> dict[str, float]:
        """Take one optimizer step on the rows in `batch`, split over the data-parallel ranks.

        Return the objective's metrics summed over all rows, and the gradient's norm.
        """
        with self._adapter_dropout():
            totals = self._accumulate(batch[self.mesh.rows(len(batch))], objective)
        gradients = self._gradients()
        counted = [gradients[name] for name in self.owned if name in gradients]
        norms = torch._foreach_norm(counted or [torch.zeros(1)])
        figures = torch.stack(list(totals.values())).cpu().double() / self.mesh.layout.tp
        square = torch.stack(norms).cpu().double().square().sum()
        *sums, square = self.mesh.all_reduce(torch.cat([figures, square[None]])).tolist()
        result = dict(zip(totals, sums, strict=True)) | {"grad_norm": math.sqrt(square)}
        if not math.isfinite(result["loss"] + result["grad_norm"]):
            raise MeshwrightError(
                f"non-finite loss or gradient in update {self.updates + 1} "
                f"(loss {result['loss']:.4g}, gradient norm {result['grad_norm']:.4g})",
                remedy="The weights were not changed. Lower settings.lr, or add warmup_steps.",
            )
        self._step(gradients, lr, result["grad_norm"])
        for weight in self.net.parameters.values():
            weight.grad = None
        return result

    def _adapter_dropout(self) -> AbstractContextManager[None]:
        if not (self.net.adapters and self.settings.lora_dropout):
            return nullcontext()
        # The masks must be the same within a tensor-parallel group, and after a resume.
        self.mesh.world.seed(seed_of(self.settings.seed, "lora", self.updates, self.mesh.dp_rank))
        return self.net.adapters.dropping_out()

    def _accumulate(self, rows: Tensor, objective: Objective) -> dict[str, Tensor]:
        layout = self.mesh.layout
        micro_batches = rows.split(layout.micro_batch)
        totals: dict[str, Tensor] = {}
        for index, micro_batch in enumerate(micro_batches, 1):
            if self.net.uses_fsdp and len(micro_batches) > 1:
                self._defer_collectives(index == len(micro_batches))
            figures = objective(micro_batch)
            # FSDP averages over dp, and the shares are meant to be added.
            (figures["loss"] * (layout.dp if self.net.uses_fsdp else 1)).backward()
            totals = {key: value.detach() + totals.get(key, 0) for key, value in figures.items()}
        return totals

    def _defer_collectives(self, last: bool) -> None:
        """Put off the collectives that this ZeRO stage needs only in the `last` micro-batch."""
        root, zero = self.net.root, self.mesh.layout.zero
        if zero == 2:
            root.set_reshard_after_backward(last)
        if zero == 0:
            root.set_requires_all_reduce(last)

    def _gradients(self) -> dict[str, Tensor]:
        gradients = {
            name: local(weight.grad)
            for name, weight in self.net.parameters.items()
            if weight.grad is not None and local(weight).numel()
        }
        if self.mesh.layout.dp > 1 and not self.net.uses_fsdp:
            group = self.mesh.dp_group
            pending = [dist.all_reduce(g, group=group, async_op=True) for g in gradients.values()]
            for work in pending:
                work.wait()
        partial = [gradients[name] for name in gradients if has_partial_gradient(name)]
        if partial and self.mesh.layout.tp > 1:
            total = torch.cat([each.flatten() for each in partial]).to(self.net.device)
            dist.all_reduce(total, group=self.mesh.tp_group)
            parts = total.split([each.numel() for each in partial])
            for gradient, part in zip(partial, parts, strict=True):
                gradient.copy_(part.view_as(gradient))
        return gradients

    def _step(self, gradients: dict[str, Tensor], lr: float, norm: float) -> None:
        settings, state = self.settings, self.state()
        excess = norm / settings.max_grad_norm if settings.max_grad_norm else 0.0
        # Norms and biases are not decayed.
        for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0)):
            names = [name for name, part in gradients.items() if (part.ndim > 1) == is_matrix]
            if not names:
                continue
            device = gradients[names[0]].device
            weights, first, second = ([parts[name] for name in names] for parts in state.values())
            steps = torch.full((len(names),), float(self.updates), device=device)
            adamw(
                weights,
                [gradients[name] for name in names],
                first,
                second,
                [],
                list(steps),
                fused=True,
                grad_scale=torch.tensor(excess, device=device) if excess > 1 else None,
                amsgrad=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=lr,
                weight_decay=decay,
                eps=settings.eps,
                maximize=False,
            )
        self.updates += 1

"""A warm-up step on a tiny model, before a CPU rank starts to count its memory.

The first step imports code and starts threads, tens of megabytes that are no part of the job and
that would otherwise count toward its peak and its cap.
"""

from dataclasses import replace

import torch

from meshwright.engines.builtin.settings import CommonSettings
from meshwright.spec.flow import Flow
from meshwright.spec.placement import Plan
from meshwright.workloads.learner import Learner
from meshwright.workloads.parallel_model import ParallelModel
from meshwright.workloads.sequences import Sequences
from meshwright.workloads.world import CallMesh, World


def warm_up(world: World, plan: Plan, flow: Flow) -> None:
    call = next((call for call in flow.calls if call.kind == "train"), None)
    if call is None:
        return
    mesh = CallMesh(world, plan.calls[call.name])
    if not mesh.member:
        return
    model, width = call.model, 8 * mesh.layout.tp
    model = replace(
        model,
        source="",
        pattern=(),
        layers=1,
        dense_layers=0,
        window_layers=min(1, model.window_layers),
        hidden=8 * model.heads,
        head_dim=8,
        image_size=model.patch_size,
        ffn=width,
        expert_ffn=min(width, model.expert_ffn),
        vocab=width,
    )
    net = ParallelModel(replace(call, model=model), mesh)

    def objective(_rows: torch.Tensor) -> dict[str, torch.Tensor]:
        if model.patch_size:
            image = torch.rand(1, model.channels, model.image_size, model.image_size)
            return {"loss": net.root(image.to(net.dtype)).float().sum()}
        return {"loss": net.cross_entropy(Sequences.of([([0], [1, 2, 3, 4])]))}

    Learner(net, CommonSettings()).update(torch.arange(mesh.layout.dp), objective, lr=0.0)

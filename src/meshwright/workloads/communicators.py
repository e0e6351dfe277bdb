"""Starting a job's communicators before its models take the device's memory.

NCCL allocates outside torch's allocator, when a group first runs each kind of collective. By then
the allocator would have reserved what a step needs, and it gives nothing back to NCCL.
"""

import torch
import torch.distributed as dist

from meshwright.spec.flow import Flow
from meshwright.spec.placement import Plan
from meshwright.workloads.world import CallMesh, World

# Large enough that NCCL takes the algorithms and the channels that it takes for a model's tensors.
_ELEMENTS = 1 << 22


def start_communicators(world: World, plan: Plan, flow: Flow) -> None:
    """Run a first collective in each group that the plan will use. Every rank must call this."""
    reducing: list[dist.ProcessGroup] = []
    exchanging: list[dist.ProcessGroup] = []
    for call in flow.calls:
        place = plan.calls[call.name]
        if (mesh := CallMesh(world, place)).member:
            # The replicas of a frozen model never talk to each other on the device.
            uses_dp = call.kind == "train" or place.layout.zero > 0
            reducing += [mesh.tp_group, mesh.dp_group] if uses_dp else [mesh.tp_group]
        if call.weights_from:
            ranks = sorted({*place.span, *plan.calls[call.weights_from].span})
            group = world.group(ranks)
            exchanging += [group] if world.rank in ranks else []
    # Each rank takes its groups in the order of their creation, so none waits for another in vain.
    for group in world.groups():
        if group in reducing or group in exchanging:
            _start(group, world.device, reduces=group in reducing, exchanges=group in exchanging)
    world.synchronize()
    torch.get_device_module(world.device).empty_cache()


def _start(
    group: dist.ProcessGroup, device: torch.device, *, reduces: bool, exchanges: bool
) -> None:
    if group.size() == 1:
        return
    part = torch.zeros(_ELEMENTS // group.size(), device=device)
    whole = part.repeat(group.size())
    if reduces:
        dist.all_reduce(whole, group=group)
        parts = list(whole.chunk(group.size()))
        dist.all_gather(parts, part, group=group)
        dist.reduce_scatter(part, parts, group=group)
    if exchanges:
        dist.all_to_all_single(torch.empty_like(whole), whole, group=group)

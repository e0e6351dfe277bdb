"""The models of a plan on their ranks, and the resharding that updates a trained one's copies."""

import time

from meshwright.engines.builtin.rl import RLSettings
from meshwright.spec.flow import Call, Flow
from meshwright.spec.placement import Placement, Plan
from meshwright.workloads.learner import Learner
from meshwright.workloads.parallel_model import ParallelModel, weights_placement
from meshwright.workloads.resharding import Resharding
from meshwright.workloads.rollout.interface import OwnRollout, Rollout
from meshwright.workloads.rollout.vllm_rollout import VllmRollout
from meshwright.workloads.world import CallMesh, World


def _is_sharded(place: Placement) -> bool:
    return place.layout.zero > 0 and place.layout.dp > 1


def _sharding(place: Placement) -> tuple[range, int, bool]:
    """Return a key that is equal for two placements whose ranks hold the same shards."""
    return place.span, place.layout.tp, _is_sharded(place)


class PlacedModels:
    """The models and the learners of the calls that this rank takes part in, by call name."""

    def __init__(self, world: World, plan: Plan, flow: Flow, settings: RLSettings) -> None:
        self._world, self._plan, self._flow = world, plan, flow
        self.meshes = {name: CallMesh(world, plan.calls[name]) for name in plan.order}
        self._copies = [call for call in map(flow.call, plan.order) if call.weights_from]
        # vLLM starts on empty devices, and is asleep before the other models take their share.
        self._vllm = {
            call.name: self._start_vllm(call, settings)
            for call in flow.calls
            if call.kind == "generate" and call.rollout == "vllm"
        }
        self._up_to_date: set[str] = set()
        """The vLLM calls that have received their weights since these were last trained."""
        self._moves: dict[str, Resharding] = {}
        for call in self._copies:
            trainer = flow.call(call.weights_from or "")
            if call.name not in self._vllm and not self._shares_weights(call, trainer):
                source = weights_placement(trainer, plan.calls[trainer.name])
                self._moves[call.name] = Resharding(world, source, plan.calls[call.name])
        self.nets: dict[str, ParallelModel] = {}
        frozen: dict[object, ParallelModel] = {}
        # Build the copies first, since each is freed again before a trainer needs the memory.
        # A reference that may be a trainer's base comes last.
        for call in sorted(flow.calls, key=lambda call: (not call.weights_from, call.is_lora_base)):
            mesh = self.meshes[call.name]
            if not mesh.member or call.name in self._vllm:
                continue
            alike = (call.weights, _sharding(mesh.placement))
            net = frozen.get(alike) or self._lent_base(call, mesh)
            net = net or ParallelModel(call, mesh, settings.seed, settings)
            self.nets[call.name] = net
            if call.kind != "train":
                if not call.weights_from:
                    frozen[alike] = net
                self.leave(call)
        self.learners = {
            name: Learner(net, settings)
            for name, net in self.nets.items()
            if net.call.kind == "train"
        }
        self.rollouts: dict[str, Rollout] = {
            call.name: self._vllm.get(call.name) or OwnRollout(self.nets[call.name])
            for call in flow.calls
            if call.kind == "generate" and self.meshes[call.name].member
        }

    def _start_vllm(self, call: Call, settings: RLSettings) -> VllmRollout:
        mesh, source = self.meshes[call.name], self._flow.call(call.weights_from or call.name)
        rollout = VllmRollout(call, mesh, weights_placement(source, self._plan.calls[source.name]))
        if mesh.member:
            if not call.weights_from:
                rollout.receive(ParallelModel(call, mesh, settings.seed))
            rollout.start(self._plan, settings.vllm_python)
        return rollout

    def _lent_base(self, call: Call, mesh: CallMesh) -> ParallelModel | None:
        """Return the actor without its adapters, if that is this call's model and placement."""
        for net in self.nets.values() if call.is_lora_base else ():
            is_actor = net.call.kind == "train" and not net.call.scalar_head
            if is_actor and _sharding(net.mesh.placement) == _sharding(mesh.placement):
                return net.base_for(call, mesh)
        return None

    def _shares_weights(self, call: Call, trainer: Call) -> bool:
        """Return whether the call can use the trainer's weights in place, before their update."""
        mine, theirs = (self._plan.calls[each.name] for each in (call, trainer))
        first = self._plan.order.index(call.name) < self._plan.order.index(trainer.name)
        same = _sharding(mine) == _sharding(theirs) and not _is_sharded(mine)
        return (
            first and same and call.dtype == "fp32" and not (trainer.offload or trainer.lora_rank)
        )

    def move_before(self, call: Call) -> dict[str, float]:
        """Make the moves that are due, on every rank, and return the seconds of each by its call.

        A trainer's weights go out before the first call that uses or changes them.
        """
        trainer = call.weights_from or call.name
        copies = [copy for copy in self._copies if copy.weights_from == trainer]
        users = {trainer, *(copy.name for copy in copies)}
        is_first = call.name == next(name for name in self._plan.order if name in users)
        seconds = self._update(trainer, copies) if is_first else {}
        if call.kind == "train":
            self._up_to_date -= users
        return seconds

    def refresh(self, call: Call) -> None:
        """Give a call its trainer's present weights, between two steps. Every rank calls this."""
        if call.weights_from:
            self._update(call.weights_from, [call])

    def _update(self, trainer: str, copies: list[Call]) -> dict[str, float]:
        seconds = {}
        source = self.nets.get(trainer)
        for copy in copies:
            target, move = self.nets.get(copy.name), self._moves.get(copy.name)
            if rollout := self._vllm.get(copy.name):
                if copy.name not in self._up_to_date and (source or rollout.mesh.member):
                    seconds[copy.name] = rollout.receive(source)
                self._up_to_date.add(copy.name)
            elif move is None and target and source:
                target.share_weights_of(source)
            elif move and (net := target or source):
                move.barrier()
                started = time.perf_counter()
                if target:
                    target.allocate()
                held, wanted = (each.weights() if each else {} for each in (source, target))
                move.run(net.weight_shapes, held, wanted, net.dtype)
                self._world.synchronize()
                seconds[copy.name] = time.perf_counter() - started
        return seconds

    def enter(self, call: Call) -> None:
        if rollout := self._vllm.get(call.name):
            rollout.enter()
        elif call.kind != "train":
            self.nets[call.name].set_idle(False)

    def leave(self, call: Call) -> None:
        """Give back the device memory that a call's weights need only while it runs."""
        if rollout := self._vllm.get(call.name):
            rollout.leave()
        elif call.name in self._moves:
            self.nets[call.name].release()
        elif call.kind != "train":
            self.nets[call.name].set_idle(True)

    def outside_bytes(self, call: Call) -> int:
        """Return the most that another process has held on this rank's device for a call."""
        rollout = self._vllm.get(call.name)
        return rollout.peak_bytes() if rollout else 0

    def close(self) -> None:
        for rollout in self._vllm.values():
            rollout.close()

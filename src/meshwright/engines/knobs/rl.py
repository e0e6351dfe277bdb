"""The knobs that RL engines have in common: the rollout's servers, and the split of the GPUs."""

from collections.abc import Iterator

from meshwright.engines.knobs.base import Alternative, EngineKnobs, Knob, Writer
from meshwright.engines.shared.rl_rows import MOST_SERVER_PERCENT
from meshwright.engines.shared.table import PlannedCall
from meshwright.spec.layout import divisors
from meshwright.spec.regimes import ASYNCHRONOUS

_MEMORY_PERCENTS = (30, 40, 50, 60, 70, 80, 85)
_MOST_PERCENT_BESIDE_A_TRAINER = 80


class RolloutKnobs(EngineKnobs):
    config_may_lack_keys = False
    """Whether jobs bring a whole config of their own, so that any setting may be new to it."""

    def flag(self, name: str) -> str:
        # Hydra's `++` sets a key whether or not the config has it.
        may_be_new = self.config_may_lack_keys or name.startswith("+")
        return f"++{name.lstrip('+')}" if may_be_new else name

    @property
    def on_megatron(self) -> bool:
        return self.layout.zero < 3

    @property
    def generators(self) -> list[str]:
        return [call.name for call in self.flow.calls if call.kind == "generate"]

    @property
    def is_colocated(self) -> bool:
        calls = self.now.plan.calls
        return calls[self.generators[0]].first_gpu in calls[self.actor.name].span

    def server_tp(self, write: Writer) -> Iterator[Knob]:
        """Yield the knob of the servers' tp, unless they also split the model in other ways."""
        server = self.now.plan.calls[self.generators[0]].layout
        if server.pp == server.ep == 1:
            node = min(self.cluster.gpus_per_node, self.cluster.gpus)
            sizes = [tp for tp in divisors(node, node) if self.model.heads % tp == 0]
            yield self.knob("tp", sizes, write=write, calls=self.generators)

    def server_memory(self, name: str) -> Knob:
        most = _MOST_PERCENT_BESIDE_A_TRAINER if self.is_colocated else MOST_SERVER_PERCENT

        def write(new: PlannedCall) -> dict[str, float]:
            return {name: new.layout.memory_percent / 100}

        percents = [percent for percent in _MEMORY_PERCENTS if percent <= most]
        return self.knob("memory_percent", percents, write=write, calls=self.generators)

    def rollout_sizes(self) -> list[int]:
        """Return the sizes of a separate rollout: whole nodes, or parts of the only one."""
        gpus, node = self.cluster.gpus, self.cluster.gpus_per_node
        if len(self.trainers) + len(self.generators) < len(self.flow.calls):
            return []
        if gpus <= node:
            return list(range(1, gpus))
        return list(range(node, gpus, node)) if gpus % node == 0 else []

    def split(self, write: Writer) -> Iterator[Knob]:
        """Yield the knob that moves GPUs between the trainer and a separate rollout."""
        rollout = self.now.plan.calls[self.generators[0]].layout.gpus
        if not self.is_colocated and rollout in self.rollout_sizes():
            yield self.knob("rollout_gpus", self.rollout_sizes(), write=write)

    def asynchronous(self, how: str, regime: str) -> Iterator[Alternative]:
        """Yield the job with its rollout a step ahead of the trainer, on GPUs of its own."""
        if self.flow.regime not in ASYNCHRONOUS and self.rollout_sizes():
            yield Alternative(how, "trains on samples that are a step old", {"regime": regime})

    def fp8_rollout(self, how: str) -> Iterator[Alternative]:
        generator = self.generator
        if generator and generator.rollout_dtype != "fp8" and self.cluster.device.fp8_tflops:
            yield Alternative(how, "generates in fp8", {"rollout_dtype": "fp8"})

    def fp8_cache(self, how: str) -> Iterator[Alternative]:
        if self.generator and self.generator.kv_cache_dtype != "fp8":
            yield Alternative(how, "keeps the KV cache in fp8", {"kv_cache_dtype": "fp8"})

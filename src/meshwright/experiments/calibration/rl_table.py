"""A row of a table of runs that has a `flow`, and so describes a whole RL step."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from meshwright.base.errors import InputError
from meshwright.cost.rl.engines import RL_ENGINES
from meshwright.experiments.calibration.rl_runs import MEASURED_TIMES, RLRun
from meshwright.experiments.calibration.table_cells import YES_NO, RowCells
from meshwright.spec.cluster import Cluster
from meshwright.spec.declaration import JobError, options_of
from meshwright.spec.flow import Flow
from meshwright.spec.flows import FLOWS, build_flow
from meshwright.spec.job import Batch, Job, Pin
from meshwright.spec.layout import Layout
from meshwright.spec.lengths import lengths_of
from meshwright.spec.options import CallOptions, CallSizes
from meshwright.spec.placement import Placement

_OWN_MEANING = ("offload", "rollout", "rollout_gpus")
_OPTIONS = [each for each in options_of(CallOptions) if each.name not in _OWN_MEANING]
_RL_FLOWS = {name: name for name, calls in FLOWS.items() if calls[0].kind == "generate"}
_ENGINES = {name: name for name in RL_ENGINES if name} | {
    "nemo_rl": "nemo-rl",
    "nemo rl": "nemo-rl",
}
_SWITCHES = {
    "packed": "packing",
    "recomputes_logprobs": "recompute_logprobs",
    "offload": "offload_trainer",
}
RL_COLUMNS = (
    *("flow", "engine", "train_framework", "rollout_framework", "prompts", "samples_per_prompt"),
    *("prompt_len", "max_response_len", "clip_ratio", "has_reference", "has_critic"),
    *("dynamic_sampling", "colocated", "rollout_gpus", "rollout_tp", "rollout_pp", "rollout_ep"),
    *("gpu_memory_utilization", "max_num_seqs", "max_tokens_per_gpu", "minibatches"),
    "offload_optimizer",
    *("generate_includes_sync", "logprob_includes_reference", *_SWITCHES, *MEASURED_TIMES),
    *(option.name for option in _OPTIONS),
)
USUAL_MICRO_BATCH = 2
_LONGEST_ABOVE = 0.56
"""On average, so many of a batch's lengths lie above the expected longest one."""


class RLRow(RowCells):
    """One row's cells that are not empty, read as an `RLRun`."""

    def run(self, position: str) -> RLRun:
        if "window_layers" not in self.cells:
            self.cells.pop("window", None)  # Then it says which steps were timed.
        device = self.device(self.cells.get("device") or self.assume("device", "h100"))
        node = self.count("gpus_per_node", device.gpus_per_node)
        gpus = self.count("gpus") or self.count("nodes") * node or self.assume("gpus", node)
        cluster = Cluster(device, gpus, node, self.number("network_gbps", 0.001))
        if cluster.nodes > 1 and not cluster.network_gbps:
            self.assume("network_gbps", f"{cluster.node_network_gbps:g} Gbit/s per node")
        flow = self._flow(cluster)
        engine = self.choice("engine", _ENGINES, "")
        if engine and "rollout_framework" in self.cells:
            engine += f"+{self.cells['rollout_framework']}"
        run = RLRun(
            self.cells.get("id", position),
            flow,
            cluster,
            self._placements(flow, cluster),
            engine,
            self._measured(),
            self._switch("generate_includes_sync", False),
            self._switch("logprob_includes_reference", False),
            self.cells.get("source", ""),
        )
        return self._saving_memory(run)

    def _saving_memory(self, run: RLRun) -> RLRun:
        """Switch on the savings that such jobs use, if the row omits them and needs them to fit."""
        if run.estimate().fits:
            return run
        savings = {"fused_loss": "fused_loss"}
        if run.flow.calls[0].model.experts and run.placements["actor_train"].layout.zero == 1:
            savings["offload_optimizer"] = "offload"
        lean, assumed = run, []
        for column in (column for column in savings if column not in self.cells):
            lean = replace(lean, flow=_switched_on(lean.flow, savings[column]))
            assumed.append(column)
            if lean.estimate().fits:
                self.table.assumed[f"fit only with {' and '.join(assumed)}, which is assumed"] += 1
                return lean
        return run

    def _switch(self, name: str, default: bool) -> bool:
        return self.choice(name, YES_NO, default)

    def _measured(self) -> dict[str, float]:
        times = {name: value for name in MEASURED_TIMES if (value := self.number(name, 0))}
        if self._switch("dynamic_sampling", False) and "oversample" not in self.cells:
            # It generated more than it trained on, by an unknown amount.
            self.table.assumed["sample dynamically and give no oversample; 1 is assumed"] += 1
            return {k: v for k, v in times.items() if k not in ("step_s", "generate_s")}
        return times

    def _flow(self, cluster: Cluster) -> Flow:
        name = self.choice("flow", _RL_FLOWS, "grpo")
        if self._switch("has_critic", False):
            name = name.replace("grpo", "ppo")
        options: dict[str, Any] = self.options(_OPTIONS)
        options |= {key: self._switch(c, False) for c, key in _SWITCHES.items() if c in self.cells}
        budget = self.count("max_tokens_per_gpu", options.pop("token_budget", 0), least=0)
        options["offload_optimizer"] = self._switch("offload_optimizer", False)
        apart = 0 < self.count("rollout_gpus", least=0) < cluster.gpus
        if not self._switch("colocated", not apart):
            options["rollout_gpus"] = self.count("rollout_gpus", least=0) or self.assume(
                "rollout_gpus", cluster.gpus // 2
            )
        elif "colocated" in self.cells:
            # Samples may be stale there too, but rollout and training still take turns.
            options |= {"regime": "colocated", "staleness": None}
        without = ("reward",) if self._switch("has_reference", True) else ("reward", "reference")
        job = Job(self.model(), cluster, name, batch=self._batch(), without=without, **options)
        # NeMo RL also fills padded micro-batches up to a budget, which a job cannot ask for.
        return build_flow(job).with_options(token_budget=budget)

    def _batch(self) -> Batch:
        prompts = self.count("prompts") or self.count("global_batch")
        if not prompts:
            raise InputError("it has a flow and no prompts", remedy="Give the prompts in a step.")
        means = [each.name for each in options_of(CallSizes) if each.name.startswith("mean_")]
        sizes: dict[str, Any] = self.options(o for o in options_of(Batch) if o.name not in means)
        sizes |= {name: round(self.number(name, 0) or 0) for name in means}
        sizes.setdefault("prompt_len", sizes["mean_prompt_len"] or None)
        if not (sizes["mean_response_len"] or "response_quantiles" in sizes):
            self.table.assumed["give no mean_response_len; a quarter of the cap is assumed"] += 1
        batch = replace(Batch(**sizes), global_batch=prompts)
        return replace(batch, response_quantiles=batch.response_quantiles or self._tail(batch))

    def _tail(self, batch: Batch) -> str:
        """Return the quantile that the longest response, or the share at the cap, amounts to."""
        cap, mean = batch.response_len, batch.mean_response_len
        longest, clipped = self.number("max_response_len", 1), self.number("clip_ratio", 0)
        if not (cap and mean and (longest or clipped)):
            return ""
        count = (batch.global_batch or 1) * (batch.samples_per_prompt or 1)
        above = min(max(clipped or 0, _LONGEST_ABOVE / count), 0.999)
        text = f"p{100 * (1 - above):.4f}={cap if clipped else min(round(longest or cap), cap)}"
        # Each figure may be a median over several steps, so they need not agree with the mean.
        with suppress(JobError):
            lengths_of("response", cap, mean, text)
            return text
        return ""

    def _placements(self, flow: Flow, cluster: Cluster) -> dict[str, Placement]:
        apart = flow.calls[0].rollout_gpus
        if flow.asynchronous and not apart:
            raise InputError(
                "an asynchronous job has GPUs of its own for the rollout",
                remedy="Give rollout_gpus.",
            )
        training = self._training_layout(flow, cluster.gpus - apart)
        scoring = replace(training, zero=3 * (training.zero == 3), recompute="none", vpp=1)
        layouts = {"train": training, "inference": replace(scoring, recompute_layers=0)}
        layouts["generate"] = self._rollout_layout(flow, apart or cluster.gpus)
        for kind in ("train", "generate"):
            _check_splits(flow, layouts[kind])
        first = {"generate": training.gpus if apart else 0}
        return {c.name: Placement(first.get(c.kind, 0), layouts[c.kind]) for c in flow.calls}

    def _training_layout(self, flow: Flow, gpus: int) -> Layout:
        given = self.options(options_of(Layout))
        given.setdefault(
            "zero", 1 if "megatron" in self.cells.get("train_framework", "").lower() else 3
        )
        if not any(call.token_budget for call in flow.calls) and "micro_batch" not in given:
            given["micro_batch"] = self.assume("micro_batch", USUAL_MICRO_BATCH)
        if "recompute" not in given:
            given["recompute"] = self.assume("recompute", "full")
        if given.get("pp", 1) == 1:
            given.pop("vpp", None)
        if given.get("fsdp_group", 0) >= gpus:
            del given["fsdp_group"]
        given.pop("memory_percent", None)
        return Pin(**given).layout_on(gpus)

    def _rollout_layout(self, flow: Flow, gpus: int) -> Layout:
        share = self.number("gpu_memory_utilization", 0.01) or 0
        if share > 1:
            raise InputError(f"gpu_memory_utilization is {share:g}", remedy="Give a share up to 1.")
        return Pin(
            tp=self.count("rollout_tp", 1),
            pp=self.count("rollout_pp", 1),
            ep=max(self.count("rollout_ep", least=0), 1),
            micro_batch=self.count("max_num_seqs", flow.calls[0].global_batch),
            memory_percent=round(100 * share),
        ).layout_on(gpus)


def _switched_on(flow: Flow, option: str) -> Flow:
    """Return the flow with an option on in its training calls."""
    on: dict[str, Any] = {option: True}
    calls = (replace(call, **on) if call.kind == "train" else call for call in flow.calls)
    return replace(flow, calls=tuple(calls))


def _check_splits(flow: Flow, x: Layout) -> None:
    for split in flow.calls[0].model.splits:
        if not split.replicated and split.count % (ways := getattr(x, split.degree)):
            raise InputError(split.refusal.format(ways))

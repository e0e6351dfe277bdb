"""The table of runs that `mw estimate --runs` and `mw calibrate` read."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.spreadsheet import read_sheet
from meshwright.base.units import GIB
from meshwright.cost.constants import is_dated
from meshwright.cost.frameworks import FRAMEWORKS, framework_key
from meshwright.cost.switches import Switches
from meshwright.experiments.calibration.observations import Observation, RunColumns, fill_unknowns
from meshwright.experiments.calibration.rl_runs import RLRun, estimate_rl_run
from meshwright.experiments.calibration.rl_table import RL_COLUMNS, RLRow
from meshwright.experiments.calibration.table_cells import (
    SHAPE_COLUMNS,
    SHAPE_FLAGS,
    RowCells,
    TableContext,
)
from meshwright.spec.cluster import Cluster
from meshwright.spec.cost_constants import Factors
from meshwright.spec.declaration import Kind, options_of
from meshwright.spec.flow import Call
from meshwright.spec.layout import Layout, Pin
from meshwright.spec.options import CallOptions, CallSizes, Dtype
from meshwright.spec.profile import Profile

MAX_ROWS, MOST_ERRORS = 200_000, 10
_CALL_OPTIONS = [o for o in (*options_of(CallOptions), *options_of(CallSizes)) if o.column]
COLUMNS = (
    *("id", "source", "assumed", "framework", "kind", "device", "gpus", "nodes", "gpus_per_node"),
    *("network_gbps", "model", *SHAPE_COLUMNS, *SHAPE_FLAGS),
    *("seq_len", "response_len", "global_batch", "samples_per_prompt", "protocol"),
    "engine_release",
    *(option.name for option in (*options_of(Layout), *options_of(Switches), *_CALL_OPTIONS)),
    *("outcome", "step_s", "allocated_gib", "reserved_gib"),
)
# What engines and people call the same things.
_SYNONYMS = {
    "gpus": "num_gpus n_gpus ngpus gpu_count world_size",
    "nodes": "num_nodes nnodes",
    "seq_len": "seq_length sequence_length",
    "global_batch": "global_batch_size gbs",
    "micro_batch": "micro_batch_size mbs",
    "dp": "data_parallel data_parallel_size",
    "tp": "tensor_parallel tensor_parallel_size tensor_model_parallel_size",
    "pp": "pipeline_parallel pipeline_parallel_size pipeline_model_parallel_size",
    "cp": "context_parallel context_parallel_size",
    "ep": "expert_parallel expert_parallel_size expert_model_parallel_size",
    "zero": "zero_stage",
    "recompute": "gradient_checkpointing activation_checkpointing",
    "dtype": "precision",
    "kv_cache_dtype": "cache_precision",
    "step_s": "step_time_s",
}
_TITLES = {title: name for name in COLUMNS for title in (name, *_SYNONYMS.get(name, "").split())}
# Titles that could mean two things, with the columns that they may mean.
_AMBIGUOUS = dict.fromkeys(("batch", "batch_size"), ("global_batch", "micro_batch"))
_AMBIGUOUS |= {"gpu": ("device", "gpus")}
PREDICTION_COLUMNS = ("id", "step_s", "allocated_gib", "reserved_gib", "fits")
_EMPTY = frozenset(("", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null"))
_MARKDOWN_RULE = re.compile(r":?-+:?|```\w*")
_REFILLED = {"batch": False, "offline": False, "closed_loop": True}
"""Whether each protocol of a serving benchmark sends a new request whenever one ends."""
MOST_RUNNING = 1024
"""vLLM's limit on running sequences on large GPUs, for rows that state none."""
_KINDS: dict[str, Kind] = {"train": "train", "generate": "generate", "inference": "inference"}


@dataclass(frozen=True)
class RunTable:
    observations: list[Observation]
    notices: list[str]
    """What was assumed or ignored, for the user to know."""
    rl_runs: list[RLRun] = field(default_factory=list)
    """The rows that have a `flow`."""
    has_flow: list[bool] = field(default_factory=list)
    """For each row in turn, whether it is among those."""


def estimate_table(table: RunTable, profile: Profile | None = None) -> list[dict[str, Any]]:
    """Return the predictions for every row of a table, in its order."""
    calls = iter(estimate_runs(table.observations, profile) if table.observations else ())
    steps = (estimate_rl_run(run, profile) for run in table.rl_runs)
    return [next(steps if has_flow else calls) for has_flow in table.has_flow]


def estimate_runs(
    observations: Sequence[Observation], profile: Profile | None = None, base: Factors | None = None
) -> list[dict[str, Any]]:
    """Return each row's `PREDICTION_COLUMNS`, its full layout and whether it is calibrated."""
    rows = fill_unknowns(observations, base)
    found = RunColumns(rows, profile, base).predict()
    figures = found.time_s, found.allocated_bytes / GIB, found.reserved_bytes / GIB
    return [
        {
            "id": row.id,
            "step_s": float(f"{time_s:.6g}"),
            "allocated_gib": float(f"{allocated:.5g}"),
            "reserved_gib": float(f"{reserved:.5g}"),
            "fits": int(fits),
            "layout": vars(row.layout),
            "calibrated": bool(profile and profile.covers(row.cluster.device.name)),
        }
        for row, fits, time_s, allocated, reserved in zip(rows, found.fits, *figures, strict=True)
    ]


def read_run_table(path: Path) -> RunTable:
    """Return the rows of a table of runs, or raise InputError naming the bad ones."""
    sheet = read_sheet(read_text(path), path, lambda t: _key(t) in _TITLES, max_rows=MAX_ROWS)
    if sheet is None:
        raise InputError(
            "no header row names the columns of a table of runs",
            file=path,
            remedy="Begin with one, such as: model,device,gpus,seq_len,global_batch,tp,pp,step_s",
        )
    keys = [_key(title) for title in sheet.header]
    # A column that has our own name for a thing wins over one that has a synonym.
    header = [key if _TITLES.get(key) in keys else _TITLES.get(key, key) for key in keys]
    sheet.require_distinct([name for name in header if name in COLUMNS])
    own = RL_COLUMNS if "flow" in header else ()
    sheet.require_distinct([name for name in header if name in own])
    ignored = _ignored(header, (*COLUMNS, *own), path)
    table = TableContext(sheet)
    observations: list[Observation] = []
    rl_runs: list[RLRun] = []
    has_flow: list[bool] = []
    errors: list[InputError] = []
    for line, texts in sheet.rows:
        # Spreadsheets drop a row's last empty cells, so only a long row is certainly wrong.
        if any(texts[len(header) :]):
            raise sheet.width_error(line, len(texts), len(header))
        cells = {k: v for k, v in zip(header, texts, strict=False) if v and v.lower() not in _EMPTY}
        if not cells or all(map(_MARKDOWN_RULE.fullmatch, cells.values())):
            continue
        has_flow.append("flow" in cells)
        try:
            if has_flow[-1]:
                rl_runs.append(RLRow(table, cells).run(str(len(has_flow))))
            else:
                observations.append(_Row(table, cells).observation(str(len(has_flow))))
        except InputError as error:
            row = f"row {cells['id']!r}: " if "id" in cells else ""
            errors.append(
                InputError(row + error.message, file=path, line=line, remedy=error.remedy)
            )
            if len(errors) == MOST_ERRORS:
                break
    if errors:
        first, more = errors[0], "".join(f"\n{error}" for error in errors[1:])
        remedy = first.remedy + more if first.remedy else more.lstrip("\n")
        raise InputError(first.message, file=path, line=first.line, remedy=remedy)
    if not has_flow:
        raise InputError("it has a header but no runs", file=path)
    notices = [f"{n} of {len(has_flow)} rows {what}" for what, n in table.assumed.items()]
    width = max(index + 1 for index, name in enumerate(header) if name)
    if short := sum(len(texts) < width for _, texts in sheet.rows):
        notices.append(f"{short} rows end early; their last cells are taken as empty")
    notices += [f"ignored columns: {', '.join(ignored)}"] if ignored else []
    return RunTable(observations, notices, rl_runs, has_flow)


def _key(title: str) -> str:
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_")


def _ignored(header: list[str], columns: Sequence[str], path: Path) -> list[str]:
    """Return the unknown column names. One that looks like a misspelt column is refused."""
    ignored = [name for name in header if name and name not in columns]
    # `notes` is a common title, and no misspelling of `nodes`.
    absent = [name for name in columns if name not in (*header, "nodes")]
    for name in ignored:
        if name in _AMBIGUOUS:
            meant = [column for column in _AMBIGUOUS[name] if column in absent]
        else:
            meant = difflib.get_close_matches(name, absent, n=1, cutoff=0.8)
        if meant:
            raise InputError(
                f"unknown column {name!r}",
                file=path,
                remedy=f"Did you mean {' or '.join(map(repr, meant))}? To have it ignored, name "
                "it less like that.",
            )
    return ignored


@dataclass(frozen=True)
class _Row(RowCells):
    """One row's cells that are not empty, read as an `Observation`."""

    def observation(self, position: str) -> Observation:
        cells, framework = self.cells, self.cells.get("framework", "")
        kind = self.choice("kind", _KINDS, "train")
        device = self.device(cells.get("device") or self.assume("device", "h100"))
        node = self.count("gpus_per_node", device.gpus_per_node)
        if {"nodes", "gpus"} <= cells.keys() and "gpus_per_node" not in cells:
            node = -(-self.count("gpus") // self.count("nodes"))
        layout = self.layout(kind, framework, node)
        call = self.call(kind, layout, device.default_dtype)
        cluster = Cluster(device, layout.gpus, node, self.number("network_gbps", 0.001))
        if cluster.nodes > 1 and not cluster.network_gbps:
            self.assume("network_gbps", f"{cluster.node_network_gbps:g} Gbit/s per node")
        switches = {name: int(value) for name, value in self.options(options_of(Switches)).items()}
        tunable = {
            "train": ("micro_batch", "recompute", *(["vpp"] if layout.pp > 1 else [])),
            "inference": ("micro_batch",),
            "generate": (),
        }[kind]
        unknown = tuple(name for name in tunable if name not in cells)
        for name in unknown:
            self.table.assumed[f"give no {name}; the fastest that fits is assumed"] += 1
        ran, measured = self.measurements()
        if kind == "generate" and "protocol" in cells and call.model.experts and layout.dp > 1:
            # One server was measured, so its data-parallel ranks share the experts.
            switches.setdefault("etp", max(layout.dp * layout.tp // layout.ep, 1))
        _check(call, cluster, layout)
        return Observation(
            cells.get("id", position),
            call,
            cluster,
            layout,
            framework,
            tuple(switches.items()),
            unknown,
            ran,
            *measured,
            source=cells.get("source", ""),
            dated=is_dated(framework_key(framework, kind), cells.get("engine_release", "")),
        )

    def measurements(self) -> tuple[bool | None, tuple[float | None, float | None, float | None]]:
        """Return whether it ran, and its time and peaks, which an out-of-memory run has none of."""
        outcomes: dict[str, bool | None] = {"ok": True, "oom": False}
        ran = self.choice("outcome", outcomes, None)
        if ran is False:
            return False, (None, None, None)
        names = ("step_s", "allocated_gib", "reserved_gib")
        time_s, allocated, reserved = (self.number(name, 1e-9) for name in names)
        ran = True if time_s or allocated or reserved else ran
        return ran, (time_s, allocated and allocated * GIB, reserved and reserved * GIB)

    def layout(self, kind: Kind, framework: str, node: int) -> Layout:
        given = self.options(options_of(Layout))
        if kind == "train":
            given.setdefault("zero", FRAMEWORKS[framework_key(framework)].usual_zero)
        elif kind == "generate":
            usual = min(self.count("global_batch", 1), MOST_RUNNING)
            given.setdefault("micro_batch", usual)
        if given.get("pp", 1) == 1:
            given.pop("vpp", None)
        pin = Pin(**given)
        gpus = self.count("gpus") or self.count("nodes") * node or (pin.dp or 0) * pin.replica_gpus
        if not gpus:
            self.table.assumed["give no gpus; dp 1 is assumed"] += 1
        return pin.layout_on(gpus or pin.replica_gpus)

    def call(self, kind: Kind, layout: Layout, dtype: Dtype) -> Call:
        model = self.model()
        seq_len = self.count("seq_len") or self.assume("seq_len", model.fixed_seq_len or 4096)
        if "global_batch" not in self.cells:
            self.table.assumed["give no global_batch; one micro-batch a rank is assumed"] += 1
        response = self.count("response_len", least=0)
        if kind == "generate" and not response:
            self.table.assumed["give no response_len; half of seq_len is assumed"] += 1
            response = max(1, seq_len // 2)
        # Benchmarks of experts force the router into balance.
        options: dict[str, Any] = {"dtype": dtype, "expert_imbalance": 0}
        options |= self.options(_CALL_OPTIONS)
        sequences = self.count("global_batch", layout.dp * self.count("micro_batch", 1))
        if kind == "generate":
            options["samples_per_prompt"] = self.count("samples_per_prompt", 1)
            options["in_flight"] = sequences if self.choice("protocol", _REFILLED, False) else 0
            if options["dtype"] == "fp8" and "kv_cache_dtype" not in options:
                options["kv_cache_dtype"] = self.assume("kv_cache_dtype beside fp8 weights", "fp8")
        mean = options.get("mean_response_len", 0)
        if not mean <= response <= seq_len:
            raise InputError(
                f"mean_response_len {mean or response}, response_len {response} and "
                f"seq_len {seq_len} must each be at most the next"
            )
        return Call(
            name=kind,
            kind=kind,
            model=model,
            global_batch=sequences,
            seq_len=seq_len,
            response_len=response,
            **options,
        )


def _check(call: Call, cluster: Cluster, x: Layout) -> None:
    """Refuse only what no framework can run: real runs have uneven batches and empty stages."""
    model = call.model
    cluster.device.check_dtype(call.dtype)
    for split in model.splits:
        if not split.replicated and split.count % (ways := getattr(x, split.degree)):
            raise InputError(split.refusal.format(ways))
    if x.ep > x.dp * x.tp * x.cp:
        ranks = f"dp {x.dp} x tp {x.tp} x cp {x.cp} = {x.dp * x.tp * x.cp}"
        raise InputError(f"ep {x.ep} is more than {ranks}")
    if call.kind == "generate" and model.architecture.encoder:
        raise InputError(f"{model.name} is a ViT, which cannot generate")

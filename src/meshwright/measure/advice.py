"""What to do about a failure: by its kind, unless its line or the ranks' waits say more."""

from meshwright.base.blame import HangCause
from meshwright.measure.engine_terms import ENGINES
from meshwright.measure.remedies import MISMATCH, Remedy, remedy_for_line

GENERATION_OOM = Remedy(
    "The generation engine needed more memory than it had left beside its KV cache. Lower "
    "{cache_share}, or raise {rollout_tp}."
)

BY_KIND = {
    "device_oom": Remedy(
        "Lower {micro_batch}, turn on {recompute} or shard over more GPUs. `mw plan` lists the "
        "layouts that fit."
    ),
    "host_oom": Remedy("Request more host memory, lower {workers} or offload less."),
    "collective_timeout": Remedy(
        "The ranks that time out were waiting for another. Read the last lines of those that "
        "logged no timeout, and if the wait was expected, raise {timeout}. `mw run` gathers every "
        "rank's stack and calls; elsewhere, set TORCH_FR_DUMP_TEMP_FILE=FOLDER/rank_ and give that "
        "folder to `mw report`.",
        "",
    ),
    "nan_loss": Remedy(
        "Resume from an earlier checkpoint with a lower {learning_rate} or a longer warm-up, "
        "prefer bf16 to fp16, and look at the data of that step."
    ),
    "hardware": Remedy(
        "Report the node to the cluster's operators, and resume the job without it.", "node"
    ),
    "address_in_use": Remedy(
        "Another job or a leftover process is using the port. Choose a free port; `mw run` sets "
        "MASTER_PORT to one.",
        "",
    ),
    "time_limit": Remedy("Request more walltime, or resume from the last checkpoint.", ""),
    "preempted": Remedy(
        "Resume from the last checkpoint, or use a queue that is not preempted.", ""
    ),
    "stalled": Remedy(
        "The ranks' stacks show what they were doing. If the pause was expected, raise `stall` in "
        "the recipe.",
        "",
    ),
    "error": Remedy(
        "The lines before the quoted one show where it arose. To inspect that place, put "
        "`breakpoint()` there and start the job with `mw run` on a terminal."
    ),
}

BY_HANG: dict[HangCause, Remedy] = {
    "absent": Remedy(
        "The other ranks were only waiting. Read the named rank's stack and last lines: it is "
        "usually held up by data loading, a file system, or a branch that only it takes. If it "
        "needs that long, raise {timeout}; if one node recurs, leave that node out.",
        "",
    ),
    "mismatch": MISMATCH,
    "deadlock": Remedy(
        "Every rank of a group has to make the same calls in the same order. Look for a "
        "collective under a condition that depends on the rank or on its data, such as a skipped "
        "batch, an unused expert or a data loader that ends early."
    ),
    "link": Remedy(
        "The ranks agree, so test the path between their nodes: `ibstat` and `dmesg` on each, then "
        "nccl-tests' all_reduce_perf. NCCL_DEBUG=WARN names the peer of a failed connection.",
        "network",
    ),
}


def remedy_for(kind: str, line: str = "") -> Remedy:
    """Return the advice for a kind of failure, or for its line where that is more exact."""
    general, exact = BY_KIND.get(kind, BY_KIND["error"]), remedy_for_line(line)
    # These lines mention a kill or a cancel, but their kind has already explained it.
    if exact is None or kind in ("time_limit", "preempted", "stalled", "address_in_use"):
        return general
    if kind == "hardware":
        return exact if exact.at_fault in ("node", "network") else general
    if kind.endswith("_oom") and exact.at_fault != "program":
        return general
    return exact


def concerns_the_layout(kind: str, line: str, advice: str) -> bool:
    """Whether another training layout could cure a lack of memory that was given this advice."""
    in_generation = any(advice == GENERATION_OOM.text(engine) for engine in ENGINES)
    return not in_generation and remedy_for(kind, line) == remedy_for(kind)

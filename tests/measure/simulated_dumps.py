"""Flight-recorder dumps of a simulated job with tensor and data groups, as NCCL writes them."""

import pickle


def entry(group, number, name="all_reduce", size=64, done=True, **more):
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size]],
        "output_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "time_created_ns": 10**18 + number,
        "timeout_ms": 600_000,
        "is_p2p": name.startswith(("send", "recv")),
    } | more


def trace(entries, groups):
    config = {
        name: {"name": name, "desc": "default_pg" if name == "0" else "undefined", "ranks": ranks}
        for name, ranks in groups.items()
    }
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}


def hung_job(size, width, guilty, steps=5):
    """Yield each rank's dump, where `guilty` stopped before its last step's tensor all-reduce."""
    world = str(list(range(size)))
    columns = [str(list(range(first, size, width))) for first in range(width)]
    for rank in range(size):
        first = rank - rank % width
        row, column = f"t{first}", f"d{rank % width}"
        entries = [entry(g, n) for n in range(1, steps) for g in (row, column, "0")]
        if rank != guilty:
            entries.append(entry(row, steps, done=not first <= guilty < first + width))
            # The CPU runs ahead of the GPU, so later calls are queued too.
            entries += [entry(g, steps, done=False) for g in (column, "0")[: 1 + rank % 2]]
        members = str(list(range(first, first + width)))
        yield trace(entries, {"0": world, row: members, column: columns[rank % width]})


def write_dumps(folder, traces):
    folder.mkdir(exist_ok=True)
    for rank, each in enumerate(traces):
        (folder / f"_dump_{rank}").write_bytes(pickle.dumps(each, 2))
    return folder

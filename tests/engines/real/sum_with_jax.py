"""Join the other processes, lay the devices out as MaxText's settings say, and sum over them."""

import json
import os
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

settings = dict(word.split("=", 1) for word in sys.argv[1:])
if settings:
    # The variables that MaxText reads on CPUs. Its own port, 1234, could be taken.
    jax.distributed.initialize(
        f"{os.environ['JAX_COORDINATOR_ADDRESS']}:{os.environ['MASTER_PORT']}",
        int(os.environ["JAX_PROCESS_COUNT"]),
        int(os.environ["JOB_COMPLETION_INDEX"]),
    )
else:
    jax.distributed.initialize(
        num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
        process_id=int(os.environ["JAX_PROCESS_ID"]),
    )
shape = [
    int(settings.get(f"ici_{axis}_parallelism", n)) for axis, n in (("fsdp", -1), ("tensor", 1))
]
mesh = Mesh(np.reshape(jax.devices(), shape), ("fsdp", "tensor"))
spec = PartitionSpec("fsdp", "tensor")
numbers = np.arange(1, mesh.size + 1).reshape(mesh.devices.shape)
spread = jax.make_array_from_callback(numbers.shape, NamedSharding(mesh, spec), numbers.__getitem__)
total = jax.shard_map(
    lambda own: jax.lax.psum(own, mesh.axis_names),
    mesh=mesh,
    in_specs=spec,
    out_specs=PartitionSpec(),
)(spread)
result = {
    "processes": jax.process_count(),
    "mesh": mesh.devices.shape,
    "sum": np.asarray(total).item(),
}
print("result", json.dumps(result))

"""Takes MaxText's settings and prints its step lines, but learns only which token comes next."""

import os
import sys
import time

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

settings = dict(word.split("=", 1) for word in sys.argv[1:])
if settings["skip_jax_distributed_system"] == "false" and not jax.distributed.is_initialized():
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, int(os.environ["NNODES"]), int(os.environ["NODE_RANK"]))
print(
    f"process {jax.process_index()} has {jax.local_device_count()} of {jax.device_count()} devices"
)

vocab, length = int(settings["vocab_size"]), int(settings["max_target_length"])
passes = int(settings["gradient_accumulation_steps"])
batch = round(float(settings["per_device_batch_size"]) * jax.device_count() * passes)
everything = np.random.default_rng(0).integers(vocab, size=batch * length)
spread = NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), PartitionSpec("data"))
tokens = jax.make_array_from_callback(everything.shape, spread, everything.__getitem__)


def loss_of(table, tokens):
    return -jax.nn.log_softmax(table)[tokens, (tokens + 1) % vocab].mean()


@jax.jit
def update(table, tokens):
    loss, slope = jax.value_and_grad(loss_of)(table, tokens)
    return table - vocab / 4 * slope, loss


table = np.zeros((vocab, vocab), np.float32)
for step in range(int(settings["steps"])):
    started = time.perf_counter()
    table, loss = jax.block_until_ready(update(table, tokens))
    seconds = time.perf_counter() - started
    print(
        f"completed step: {step}, seconds: {seconds:.6f}, TFLOP/s/device: 0.000, "
        f"total_weights: {everything.size}, loss: {float(loss):.3f}"
    )

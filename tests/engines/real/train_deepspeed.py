"""A DeepSpeed script as users write one: a small language model learns to count."""

import argparse
import json
import os

import deepspeed
import torch
from torch import nn

VOCAB, HIDDEN = 32, 64

# Without this, DeepSpeed spends minutes compiling a faster all-reduce than gloo's.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args()
torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(VOCAB, HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, VOCAB)
)
engine, *_ = deepspeed.initialize(args=args, model=model, model_parameters=model.parameters())
torch.manual_seed(engine.global_rank)
losses = []
while engine.global_steps < 20:
    tokens = torch.randint(VOCAB, (engine.train_micro_batch_size_per_gpu(), 16))
    loss = nn.functional.cross_entropy(engine(tokens).transpose(1, 2), (tokens + 1) % VOCAB)
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
result = {
    "stage": engine.zero_optimization_stage(),
    "ranks": engine.world_size,
    "share": model[1].weight.ds_tensor.numel() / HIDDEN**2,
    "samples": engine.global_samples,
    "losses": [losses[0], losses[-1]],
}
print("result", json.dumps(result), flush=True)
deepspeed.comm.barrier()
# DeepSpeed leaves gloo's threads running, which now and then abort Python's own shutdown.
os._exit(0)

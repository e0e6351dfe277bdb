# The same three parts on CPU slots. A 135M advisor chooses a C kernel's loop order and tile, which
# needs no implementer. It needs a C compiler, and downloads 270 MB of weights once.
#   mw run examples/small/kernel-evolution.yaml
extends: ../kernel-evolution.yaml
name: kernels-small
cluster: {device: cpu, gpus_per_node: 4}
model: HuggingFaceTB/SmolLM2-135M-Instruct
vars: {task: ../matmul}
secrets: null
caches: null
track: null
batch: {prompt_len: 192, response_len: 4}
roles:
  evolve: {gpus: 2, settings: {steps: 3, implementer: advisor}}
plan:
  offload_optimizer: false
  pins:
    train: {gpus: 1, tp: 1}
    rollout: {first_gpu: 1, gpus: 1, tp: 1}

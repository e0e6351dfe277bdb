# A small chat model tunes a C kernel's loop order and tiling, and learns from the speedups.
# It needs a C compiler, and downloads 270 MB of weights once.
#   mw run examples/evolve.yaml
#   mw run examples/evolve.yaml roles.evolve.settings.train=false     # the search alone
name: evolve
model: HuggingFaceTB/SmolLM2-135M-Instruct
batch: {prompt_len: 192, response_len: 4}
roles:
  evolve:
    engine: evolve
    gpus: 2
    settings:
      task: matmul
      steps: 14
      islands: 4
      groups: 2
      advantage: grpo
      lr: 3e-5
plan:
  pins:  # Without these, the planner would divide the role's devices.
    train: {first_gpu: 0, gpus: 1}
    rollout: {first_gpu: 1, gpus: 1}
pools:
  eval: {gpus: 2}

# Evolve a faster GPU kernel on eight H100s: two train the advisor, four sample its ideas, and two
# time the candidates that a frozen implementer writes.
#   export GEMINI_API_KEY=...
#   mw run examples/kernel-evolution.yaml
#   mw run examples/kernel-evolution.yaml vars.task=/src/KernelBench/level1/33_BatchNorm.py
#   mw run examples/kernel-evolution.yaml roles.evolve.settings.train=false   # the search alone
name: kernels-${vars.task}-seed${vars.seed}
cluster: {device: h100, gpus_per_node: 8}
model: deepseek-ai/DeepSeek-R1-0528-Qwen3-8B  # The advisor.
vars:
  task: trimul
  seed: 3407
  coder: gemini-2.5-pro  # The implementer, at any OpenAI-compatible endpoint.
  coder_url: https://generativelanguage.googleapis.com/v1beta/openai
  coder_tokens: 50000000  # The search ends once these are spent.
secrets: [GEMINI_API_KEY]
caches: ${env:SCRATCH:-~}/.cache
track: tensorboard  # Or {to: wandb, entity: TEAM, project: NAME}.
batch: {prompt_len: 8192, response_len: 16384}
roles:
  evolve:
    engine: evolve
    gpus: 6
    settings:
      task: ${vars.task}
      seed: ${vars.seed}
      steps: 25600
      islands: 8  # PKPO rewards the best 4 of a group, which has a sample from each island.
      groups: 1
      k: 4
      implementer:
        model: ${vars.coder}
        url: ${vars.coder_url}
        key_from: GEMINI_API_KEY
        token_budget: ${vars.coder_tokens}
plan:
  offload_optimizer: true  # Sequences this long leave no room for it on two GPUs.
  pins:
    train: {first_gpu: 0, gpus: 2, tp: 2}
    rollout: {first_gpu: 2, gpus: 4, tp: 4}
pools:
  eval: {gpus: 2}

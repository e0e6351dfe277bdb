# GRPO teaches a small chat model to answer in digits. It downloads 270 MB of weights once.
#   mw run examples/grpo.yaml
name: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
flow: grpo
batch: {global_batch: 2, samples_per_prompt: 8, prompt_len: 48, response_len: 12}
roles:
  rl:
    engine: rl
    gpus: 2
    settings:
      prompts: digits.py:prompts
      reward: digits.py:reward
      steps: 20
      lr: 2e-5

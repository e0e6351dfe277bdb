# The data and the reward functions of a TRL script, unchanged, with evaluation on its test split.
#   mw run examples/trl-sums.yaml
#   mw run examples/trl-sums.yaml plan.lora_rank=16 roles.rl.settings.lr=5e-4
name: trl-sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
flow: grpo
batch: {global_batch: 2, samples_per_prompt: 8, prompt_len: 32, response_len: 10}
roles:
  rl:
    engine: rl
    gpus: 1
    settings:
      prompts: trl_sums.py:train_dataset
      eval_data: trl_sums.py:eval_dataset
      reward: [trl_sums.py:correct, trl_sums.py:brief]
      reward_weights: [1, 0.5]
      steps: 12
      eval_steps: 6
      lr: 2e-5

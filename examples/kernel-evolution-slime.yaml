# The search of kernel-evolution.yaml, with slime training the advisor on Megatron and serving it
# with SGLang. slime_evolve.py joins the two. Run it where slime and meshwright are both installed.
#   mw run examples/kernel-evolution-slime.yaml vars.slime=/src/slime
extends: kernel-evolution.yaml
vars: {slime: /root/slime, megatron: /root/Megatron-LM, shape: qwen3-8B}
assets:
  weights: {hub: "${model}"}
  converted:  # Made once, in the job, and reused until the weights change.
    command:
      - bash
      - -c
      - . "$0/scripts/models/$1.sh" && python3 "$0/tools/convert_hf_to_torch_dist.py"
        "$${MODEL_ARGS[@]}" --hf-checkpoint "$2" --save "$MESHWRIGHT_OUT"
      - ${vars.slime}
      - ${vars.shape}
      - ${assets.weights}
    where: compute
    gpus: 1
env:
  PYTHONPATH: .:${vars.slime}:${vars.megatron}
  # Settings of the evolve engine. slime's batch gives its islands and groups.
  EVOLVE: >-
    {task: "${vars.task}", seed: ${vars.seed}, k: 4,
    implementer: {model: "${vars.coder}", url: "${vars.coder_url}", key_from: GEMINI_API_KEY,
    token_budget: ${vars.coder_tokens}}}
checks:
  search: {run: [python3, slime_evolve.py, "${batch.samples_per_prompt}"], timeout: 3m}
flow: grpo
batch: {global_batch: 1, samples_per_prompt: 8}
log: {dialect: slime}
roles:
  evolve: null
  slime:
    engine: slime
    gpus: 6
    run: [python3, "${vars.slime}/train.py"]
    settings:
      hf_checkpoint: ${assets.weights}
      ref_load: ${assets.converted}
      load: ${run.dir}/checkpoints
      save: ${run.dir}/checkpoints
      save_interval: 20
      num_rollout: 25600
      rollout_function_path: slime_evolve.rollout
      disable_rollout_global_dataset: true
      disable_rewards_normalization: true  # The rewards that it gets are advantages already.
      seed: ${vars.seed}
      lr: 1e-6
      eps_clip_high: 0.28
      use_tis: true
plan:
  without: [reference]
  pins:
    train: null
    rollout: null
    actor_train: {first_gpu: 0, gpus: 2, tp: 2}
    actor_generate: {first_gpu: 2, gpus: 4, tp: 4}

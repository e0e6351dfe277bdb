# The same flow on two CPU ranks: the built-in rl engine executes whatever placement the planner
# finds, and a function stands in for the reward model.
#   mw run examples/small/ppo-placement.yaml
extends: ../ppo-placement.yaml
site: null
cluster: {device: cpu, nodes: 1}
model: {layers: 2, hidden: 64, heads: 4, vocab: 256}
models: {critic: {layers: 1, hidden: 32, heads: 2, vocab: 256}, reward: null}
batch: {global_batch: 32, prompt_len: 32, response_len: 4, minibatches: 2}
roles:
  ppo: null
  rl:
    engine: rl
    gpus: 2
    settings: {prompts: ../digits.py:prompts, reward: ../digits.py:reward, steps: 20, kl: 0.001}

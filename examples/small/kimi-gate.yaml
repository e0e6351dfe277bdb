# The same gate on two CPU ranks. The built-in trainer takes MindSpeed-MM's place, with a far
# smaller Kimi: latent attention and experts, but no vision tower.
#   mw run examples/small/kimi-gate.yaml && mw gate latest --save baseline.json
#   mw run examples/small/kimi-gate.yaml gate.baseline=baseline.json vars.experts=64   # fails
extends: ../kimi-gate.yaml
cluster: {device: cpu, gpus_per_node: 2}
source: null
assets: null
vars: {layers: 2, experts: 8}
model:
  base: kimi-k2
  vision: null
  hidden: 128
  heads: 2
  kv_heads: 2
  ffn: 256
  expert_ffn: 128
  top_k: 2
  vocab: 256
  mla_q_rank: 32
  mla_kv_rank: 32
flow: train
batch: {seq_len: 32}
roles:
  train: null
  small: {engine: train, layout: {zero: 3}, settings: {steps: 20}}
gate: null

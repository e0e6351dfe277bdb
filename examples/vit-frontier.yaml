# The largest ViT that ZeRO-3 can train on 1 to 32 nodes of Polaris.
#   mw fit examples/vit-frontier.yaml --predict
#   mw fit examples/vit-frontier.yaml cluster.account=PROJECT
name: vit-n${cluster.nodes}
site: polaris  # It chooses each job's queue, and waits where one is full.
vars: {billions: 5}
model: {base: "vit-${vars.billions}b", image_size: 1024}  # 4,096 patches
batch: {per_gpu: 1}
roles:
  train: {engine: train, layout: {zero: 3, tp: 1}, stall: 10m}
sweep: {grid: {cluster.nodes: [32, 16, 8, 4, 2, 1]}}
fit: {largest: vars.billions, among: {from: 1, to: 256}}

# The same search on one and two CPU ranks, where a cap on memory gives real failures.
#   mw fit examples/small/vit-frontier.yaml
extends: ../vit-frontier.yaml
site: null
cluster: {device: cpu, gpus_per_node: 1}
vars: {billions: 0.002}
model: {image_size: 32}
roles:
  train: {settings: {memory_cap: 120MiB, steps: 10}}
sweep: {grid: {cluster.nodes: [2, 1]}}
fit: {among: [0.002, 0.008, 0.032]}

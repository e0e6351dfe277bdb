# Whole nodes of eight H100s, in Slurm's default partition. `mw init --site` drafts your own.
cluster:
  backend: slurm
  device: h100
  gpus_per_node: 8
  walltime: 1h
  options: [--exclusive, --mem=0]
  # queues: [{name: gpu, max_nodes: 64, max_walltime: 24h}]
  # modules: [cuda]
  # container: {runtime: pyxis, image: /images/pytorch.sqsh}
env:
  NCCL_DEBUG: WARN

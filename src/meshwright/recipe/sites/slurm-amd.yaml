# Whole nodes of eight MI300Xs, in Slurm's default partition. `mw init --site` drafts your own.
cluster:
  backend: slurm
  device: mi300x
  gpus_per_node: 8
  walltime: 1h
  options: [--exclusive, --mem=0]
  # queues: [{name: gpu, max_nodes: 64, max_walltime: 24h}]
  # modules: [rocm]
  # container: {runtime: podman, image: localhost/rocm-training}
env:
  NCCL_DEBUG: WARN  # RCCL reads NCCL's variables.

# Whole nodes of eight Ascend 910Bs, in Slurm's default partition. `mw init --site` drafts your own.
cluster:
  backend: slurm
  device: ascend-910b
  gpus_per_node: 8
  gres: npu
  walltime: 1h
  options: [--exclusive, --mem=0]
  # queues: [{name: npu, max_nodes: 64, max_walltime: 24h}]
source: /usr/local/Ascend/ascend-toolkit/set_env.sh
env:
  HCCL_CONNECT_TIMEOUT: 1200

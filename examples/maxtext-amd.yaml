# MaxText on Slurm nodes of eight MI300Xs. The planner chooses the mesh, the batch per device and
# the remat policy.
#   mw run examples/maxtext-amd.yaml                        # a process for each node
#   mw run examples/maxtext-amd.yaml roles.train.per=gpu    # a process for each GPU
#   mw run examples/maxtext-amd.yaml cluster.ray=true       # either, under Ray actors
#   mw run examples/maxtext-amd.yaml model=mixtral-8x7b -e XLA_DUMP=1 -- steps=100
#   mw report --window 5:14
name: maxtext-${model}
site: slurm-amd  # Its `container` can name a ROCm image with MaxText in it.
cluster: {nodes: 4, walltime: 4h}
model: llama-3-70b
batch: {per_gpu: 4, seq_len: 8192}
vars:
  xla: --xla_gpu_enable_latency_hiding_scheduler=true
  dump: {0: "", 1: "--xla_dump_to=${run.dir}/xla"}
env:
  XLA_FLAGS: ${vars.xla} ${vars.dump.${env:XLA_DUMP:-0}}
  XLA_PYTHON_CLIENT_MEM_FRACTION: 0.95
per_model:
  mixtral-*: {cluster: {nodes: 2}, batch: {seq_len: 4096}}
  deepseek-v3: {cluster: {nodes: 16}, batch: {seq_len: 4096}}
checks:
  gpus: {run: [rocm-smi], where: nodes, timeout: 5m}
# To try a branch of MaxText, at one commit on all nodes:
# assets: {maxtext: {git: URL, revision: BRANCH, subfolder: src, pythonpath: true}}
roles:
  train:
    engine: maxtext
    stall: 20m
    progress: completed step  # Other output is no sign of life.
    settings: {steps: 15, dataset_type: synthetic, enable_checkpointing: false}

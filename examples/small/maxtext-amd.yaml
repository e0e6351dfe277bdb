# The same launch on two simulated nodes of two CPU devices. A short JAX program stands in for
# MaxText, which `roles.train.run=null` starts instead, if it is installed.
#   mw run examples/small/maxtext-amd.yaml
#   mw run examples/small/maxtext-amd.yaml roles.train.per=gpu
#   mw run examples/small/maxtext-amd.yaml cluster.backend=ray
extends: ../maxtext-amd.yaml
name: maxtext-small
site: null
cluster: {device: cpu, nodes: 2, gpus_per_node: 2}
model: {layers: 2, hidden: 64, heads: 4, ffn: 128, vocab: 256}
batch: {per_gpu: 2, seq_len: 64}
env: {DECOUPLE_GCLOUD: "TRUE"}
checks: {gpus: null}
roles:
  train:
    run: [python3, jax_trainer.py]
    settings: {learning_rate: 0.01, jax_cache_dir: "", log_config: false}

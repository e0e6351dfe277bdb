# A regression gate: MindSpeed-MM fine-tunes a shrunken Kimi-K2.5 on eight Ascend NPUs, and the run
# fails if it is slower or larger than the baseline. No checkout is changed.
#   mw run examples/kimi-gate.yaml gate=null && mw gate latest --save examples/kimi-baseline.json
#   mw run examples/kimi-gate.yaml                  # add --site slurm-ascend for a queue
cluster: {device: ascend-910b, gpus_per_node: 8, walltime: 30m}
source: /usr/local/Ascend/ascend-toolkit/set_env.sh
env:
  HCCL_CONNECT_TIMEOUT: 1200
  PYTORCH_NPU_ALLOC_CONF: expandable_segments:True
  MULTI_STREAM_MEMORY_REUSE: 2
  TASK_QUEUE_ENABLE: 1
  CPU_AFFINITY_CONF: 1
vars: {layers: 5, experts: 64, vision_layers: 5, data: /data/mllm_format_llava_instruct_data.json}
model:
  base: kimi-k2.5
  layers: ${vars.layers}
  experts: ${vars.experts}
  vision: {layers: "${vars.vision_layers}"}
assets:
  tiktoken: {pip: [tiktoken]}
  mindspeed:  # The day's tip. A run that has to fall back says so, and so does the gate.
    git: https://gitcode.com/Ascend/MindSpeed.git
    refresh: 1d
    fallback: [{path: /opt/MindSpeed-26.0.0}]
    pythonpath: true
  kimi:  # Configuration, tokenizer and processor, without the weights.
    hub: moonshotai/Kimi-K2.5
    files: ["*config*", "kimi_k25_*.py", tool_declaration_ts.py, "*.jinja", tiktoken.model]
    set:
      config.json:
        text_config: {num_hidden_layers: "${vars.layers}", n_routed_experts: "${vars.experts}"}
        vision_config.vt_num_hidden_layers: ${vars.vision_layers}
  trainer:  # The code under test. Your own checkout: assets.trainer.git=null assets.trainer.path=DIR
    git: https://gitcode.com/Ascend/MindSpeed-MM.git
    overlay: {from: "${assets.kimi}", to: mindspeed_mm/fsdp/models/kimik2_5}
    pythonpath: true
flow: sft
batch: {per_gpu: 1, seq_len: 1024}
roles:
  train:
    engine: mindspeed
    run: [python3, -m, mindspeed_mm.fsdp.train.trainer]
    layout: {ep: 8, cp: 1, zero: 3, recompute: full}
    stall: 10m
    settings:
      config: ${assets.trainer}/tests/st/run_configs/finetune_kimik2_5/kimik2_5_config.yaml
      model.model_name_or_path: &shrunken ${assets.trainer}/mindspeed_mm/fsdp/models/kimik2_5
      data.dataset_param:
        preprocess_parameters.model_name_or_path: *shrunken
        basic_parameters: {dataset: "${vars.data}", cache_dir: "${run.dir}/data", max_samples: 400}
      training.train_iters: 30
gate: {baseline: kimi-baseline.json, step_time: 5%, memory: 10%, min_steps: 30}

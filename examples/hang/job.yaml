# A job of three CPU ranks that hangs on purpose, to show how the guilty rank is found.
#   mw run examples/hang/job.yaml
name: hang
cluster: {device: cpu, walltime: 10m}
roles:
  train:
    gpus: 3
    run: [python, train.py]
log:
  pattern: 'step (?P<step>\d+) loss (?P<loss>\S+) step_time (?P<step_s>\S+)'

# Polaris, at the Argonne Leadership Computing Facility. Set cluster.account to your project.
cluster:
  backend: pbs
  device: a100-40gb
  gpus_per_node: 4
  walltime: 1h
  select: system=polaris
  resources: {filesystems: "home:eagle"}
  # An agent starts all of its node's ranks, so it must not be bound to one core.
  launcher: [mpiexec, -n, "{nodes}", --ppn, 1, --cpu-bind, none]
  queues:
    # prod routes a job to small, medium or large, and drops one that fits none of them.
    - {name: prod, min_nodes: 10, max_nodes: 24, min_walltime: 5m, max_walltime: 3h}
    - {name: prod, min_nodes: 25, max_nodes: 99, min_walltime: 5m, max_walltime: 6h}
    - {name: prod, min_nodes: 100, max_nodes: 496, min_walltime: 5m, max_walltime: 24h}
    - {name: debug, max_nodes: 2, min_walltime: 5m, max_walltime: 1h}
    - {name: debug-scaling, max_nodes: 10, min_walltime: 5m, max_walltime: 1h, max_jobs: 1}
    - {name: capacity, max_nodes: 4, min_walltime: 5m, max_walltime: 168h, max_jobs: 2}
    # Jobs here are killed without warning.
    - {name: preemptable, max_nodes: 10, min_walltime: 5m, max_walltime: 72h, by_request: true}
    - {name: demand, max_nodes: 56, min_walltime: 5m, max_walltime: 1h, by_request: true}

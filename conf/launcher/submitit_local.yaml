# @package _global_
# Submitit without a cluster, to try a sweep out. It starts all jobs at once.
defaults:
  - override /hydra/launcher: submitit_local

threads: ${hydra:launcher.cpus_per_task}
hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
    cpus_per_task: 1

# @package _global_
# A Slurm job array. A job that nears its time limit saves, is requeued and resumes.
defaults:
  - override /hydra/launcher: submitit_slurm

threads: ${hydra:launcher.cpus_per_task}
hydra:
  mode: MULTIRUN
  launcher:
    name: bdlrun
    timeout_min: 240
    cpus_per_task: 4
    # The warning must leave time for the step under way and a checkpoint.
    signal_delay_s: 300
    max_num_timeout: 1000
    additional_parameters:
      requeue: true

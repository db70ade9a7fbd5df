# @package _global_
# Jobs side by side on this machine. Each gets its share of the cores as threads.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: -1
    batch_size: 1

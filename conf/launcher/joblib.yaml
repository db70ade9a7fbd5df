# @package _global_
# Jobs side by side on this machine. Joblib gives each its share of the cores as threads.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: -1
    batch_size: 1

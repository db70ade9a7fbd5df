# @package _global_
# The rows of the suite's problems. Each file of suite/ adds a problem's model, prior and likelihood.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

# @package _global_
# Linear regression on correlated inputs, with an unknown noise.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: linear
model:
  hidden: []
prior:
  variance: 1.0
likelihood:
  noise_std: shared

# @package _global_
# Two hidden layers, which also predict the noise.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: uneven_noise
model:
  hidden: [12, 12]
  activation: tanh
prior:
  variance: 0.5

# @package _global_
# A deep and narrow network.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: spirals
model:
  hidden: [10, 10, 10, 10]
  activation: tanh
prior:
  variance: 0.5

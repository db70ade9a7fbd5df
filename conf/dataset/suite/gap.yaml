# @package _global_
# A curve with a gap in its inputs, and a known noise.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: gap
model:
  hidden: [24]
  activation: tanh
prior:
  variance: 1.0
likelihood:
  noise_std: 0.2

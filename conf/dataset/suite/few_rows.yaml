# @package _global_
# Twelve rows of five inputs.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: few_rows
model:
  hidden: [16]
  activation: relu
prior:
  variance: 0.3
likelihood:
  noise_std: 0.3

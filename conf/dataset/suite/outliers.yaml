# @package _global_
# Noise with heavy tails.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp
  - override /likelihood: student_t

dataset:
  name: outliers
model:
  hidden: [16]
  activation: tanh
prior:
  variance: 1.0
likelihood:
  noise_std: shared

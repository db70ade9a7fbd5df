# @package _global_
# Two classes, judged far from the training rows too.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: moons
model:
  hidden: [16]
  activation: tanh
prior:
  variance: 4.0

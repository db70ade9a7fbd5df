# @package _global_
# Ten classes, and more parameters than rows.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: digits
model:
  hidden: [16]
  activation: relu
prior:
  variance: 0.2

# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: mlp

dataset:
  kind: digits
prior:
  variance: 0.2

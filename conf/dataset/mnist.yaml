# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: mlp

dataset:
  kind: mnist
prior:
  variance: 10.0

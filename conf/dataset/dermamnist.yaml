# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: lenet

dataset:
  kind: dermamnist
prior:
  variance: 0.01

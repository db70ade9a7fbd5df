# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: mlp

dataset:
  kind: uci_gap
prior:
  variance: 0.03333333333333333  # 1/30

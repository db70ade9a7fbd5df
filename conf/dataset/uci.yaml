# @package _global_
defaults:
  - /schema/dataset@dataset: uci
  - _self_
  - override /model: mlp

prior:
  variance: 0.03333333333333333  # 1/30

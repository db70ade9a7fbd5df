# @package _global_
defaults:
  - /schema/dataset@dataset: custom
  - _self_
  - override /model: mlp

prior:
  variance: 0.2

# @package _global_
defaults:
  - /schema/dataset@dataset: table
  - _self_
  - override /model: mlp

prior:
  variance: 0.2

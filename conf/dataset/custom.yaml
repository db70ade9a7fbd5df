# @package _global_
defaults:
  - /schema/dataset@dataset: custom
  - _self_
  - override /model: mlp
  - override /method: auto

prior:
  variance: auto
likelihood:
  noise_std: auto

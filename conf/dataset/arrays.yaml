# @package _global_
defaults:
  - /schema/dataset@dataset: arrays
  - _self_
  - override /model: mlp
  - override /method: auto

prior:
  variance: auto
likelihood:
  noise_std: auto

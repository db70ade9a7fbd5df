# @package _global_
defaults:
  - dermamnist_map
  - _self_

method:
  lr: 2.0e-4

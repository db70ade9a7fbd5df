# @package _global_
defaults:
  - cifar10_map
  - _self_

method:
  lr: 2.0e-4

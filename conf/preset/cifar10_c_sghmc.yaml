# @package _global_
defaults:
  - cifar10_c_map

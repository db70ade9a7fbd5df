# @package _global_
defaults:
  - mnist_lenet

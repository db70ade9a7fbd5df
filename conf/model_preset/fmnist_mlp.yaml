# @package _global_
defaults:
  - mnist_mlp

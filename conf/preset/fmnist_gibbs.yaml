# @package _global_
defaults:
  - mnist_gibbs

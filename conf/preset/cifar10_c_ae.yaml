# @package _global_
defaults:
  - cifar10_c_map
  - _self_

# The SAE paper runs no L-BFGS after a training.
method:
  arrival: none

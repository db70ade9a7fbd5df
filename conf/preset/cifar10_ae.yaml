# @package _global_
defaults:
  - cifar10_map
  - _self_

# The SAE paper has no climb after a training.
method:
  arrival: none

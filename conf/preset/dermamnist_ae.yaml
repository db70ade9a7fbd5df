# @package _global_
defaults:
  - dermamnist_map
  - _self_

# The SAE paper has no climb after a training.
method:
  arrival: none

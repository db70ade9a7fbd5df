# @package _global_
defaults:
  - imdb_map
  - _self_

# The SAE paper has no climb after a training.
method:
  arrival: none

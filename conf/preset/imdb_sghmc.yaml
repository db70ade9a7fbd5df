# @package _global_
defaults:
  - imdb_map
  - _self_

method:
  lr: 2.0e-4

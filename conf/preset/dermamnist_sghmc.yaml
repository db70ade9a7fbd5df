# @package _global_
defaults:
  - dermamnist_map

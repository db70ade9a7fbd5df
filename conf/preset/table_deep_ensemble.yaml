# @package _global_
defaults:
  - table_map
  - _self_

method:
  budget: 6000

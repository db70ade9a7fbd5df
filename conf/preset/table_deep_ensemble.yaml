# @package _global_
defaults:
  - table_map
  - _self_

method:
  usual_budget: 6000

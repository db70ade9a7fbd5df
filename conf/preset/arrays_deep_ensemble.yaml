# @package _global_
defaults:
  - table_deep_ensemble

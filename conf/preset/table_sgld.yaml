# @package _global_
defaults:
  - table_sghmc

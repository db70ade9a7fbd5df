# @package _global_
defaults:
  - uci_hmc

# @package _global_
defaults:
  - uci_deep_ensemble

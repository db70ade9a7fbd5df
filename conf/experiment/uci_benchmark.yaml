# @package _global_
# The standard splits, with one network and prior for all sets. With -m it sweeps all of these.
defaults:
  - override /method: mclmc
  - override /dataset: uci

dataset:
  split: standard
model:
  hidden: [32, 32]
  activation: gelu
prior:
  variance: 0.2
reference: none
hydra:
  sweeper:
    params:
      dataset.name: boston,concrete,energy,yacht
      dataset.fold: range(20)

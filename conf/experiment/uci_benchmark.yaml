# @package _global_
# The standard splits, with the defaults for a user's own table. With -m it sweeps all nine sets.
defaults:
  - override /method: auto
  - override /dataset: uci

dataset:
  split: standard
model:
  hidden: auto
  activation: gelu
prior:
  variance: auto
likelihood:
  noise_std: auto
reference: none
hydra:
  sweeper:
    params:
      dataset.name: boston,concrete,energy,kin8nm,naval,power,protein,wine,yacht
      # Protein has five splits. The other sets have twenty: dataset.fold='range(20)'.
      dataset.fold: range(5)

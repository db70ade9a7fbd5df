# @package _global_
# Closer to HMC than the paper's SAE at the same 1,000 epochs. Chosen on first_half_total_variation.
defaults:
  - override /method: sghmc
  - override /dataset: dermamnist

method:
  budget: 1000
  chains: 2
  burn_in: 50
  search_lr: false
  arrival: none
  batch_size: 64
  lr: 4.0e-4
  # At 1, a chain of this length stays less sure of itself than HMC.
  temperature: 0.6

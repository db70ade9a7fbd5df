# @package _global_
# Papamarkou (2022) as published, on mnist or fmnist.
defaults:
  - override /method: gibbs
  - override /dataset: mnist

method:
  sweeps: 110000
  burn_in: 10000
  thin: 1
  chains: 1
  batch_size: 3000
  stratify: true
  scale_likelihood: false
  blocking: finer_nodes
  block_size: 10
  proposal_variance: [1.0e-2, 1.0e-4, 1.0e-4, 1.0e-5]
  adapt: false
  start: prior
  arrival: none
evaluation:
  chain_lengths: [1000, 10000, 20000, 30000]

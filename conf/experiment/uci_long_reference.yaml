# @package _global_
# HMC's chains mix slowly on UCI, so many of them lower the floor faster than longer ones.
defaults:
  - override /dataset: uci

reference: hmc
reference_hmc:
  chains: 40
  iterations: 320
  warmup: 140
  leapfrog_steps: 1500
  target_acceptance: 0.85

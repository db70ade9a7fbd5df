# @package _global_
# Chosen with dataset.validation=0.1: twice the paper's batch does more than twice the sweeps.
method:
  batch_size: 6000
  chains: 4
  sweeps: 2500
  thin: 10

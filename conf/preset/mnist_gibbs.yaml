# @package _global_
# The paper's batch. The rest was chosen with dataset.validation=0.1.
method:
  batch_size: 3000
  chains: 4
  sweeps: 5000
  thin: 10

# @package _global_
method:
  batch_size: 3000
  sweeps: 10000
  thin: 10

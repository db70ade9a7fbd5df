# @package _global_
# A convolutional network needs a forward pass for each block, so batches must be small.
method:
  batch_size: 256
  chains: 1
  start: init

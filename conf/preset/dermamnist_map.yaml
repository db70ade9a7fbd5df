# @package _global_
# The SAE paper's long training.
method:
  batch_size: 56
  optimizer: {lr: 7.893e-4, final_lr: 3.87e-8, beta1: 0.8774, beta2: 0.9989}

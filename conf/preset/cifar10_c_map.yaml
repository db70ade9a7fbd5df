# @package _global_
# The SAE paper's long training.
method:
  batch_size: 86
  optimizer: {lr: 9.332e-4, final_lr: 5.5e-6, beta1: 0.8947, beta2: 0.999}

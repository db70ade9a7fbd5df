# @package _global_
# The SAE paper's long training.
method:
  batch_size: 141
  optimizer: {lr: 7.436e-4, final_lr: 2.82e-4, beta1: 0.8866, beta2: 0.9989}

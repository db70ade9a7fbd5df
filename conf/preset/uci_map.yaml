# @package _global_
# The SAE paper's long training.
method:
  batch_size: 58
  optimizer: {lr: 8.989e-3, final_lr: 4.83e-5, beta1: 0.8921, beta2: 0.9962}

# @package _global_
# The SAE paper's long training.
method:
  batch_size: 155
  optimizer: {lr: 2.145e-3, final_lr: 6.03e-5, beta1: 0.8547, beta2: 0.9997}

# @package _global_
defaults:
  - cifar10_c_map
  - _self_

# The SAE paper's short training and step, with no L-BFGS after a training.
method:
  arrival: none
  short_optimizer: {lr: 2.3e-3, final_lr: 5.39e-5, beta1: 0.8731, beta2: 0.998}
  step_std: 0.02

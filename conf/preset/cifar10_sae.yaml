# @package _global_
defaults:
  - cifar10_map
  - _self_

# The SAE paper's short training and step, with no L-BFGS after a training.
method:
  arrival: none
  short_optimizer: {lr: 2.145e-3, final_lr: 1.0e-4, beta1: 0.8547, beta2: 0.9997}
  step_std: 0.02

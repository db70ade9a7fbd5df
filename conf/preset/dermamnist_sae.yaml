# @package _global_
defaults:
  - dermamnist_map
  - _self_

# The SAE paper's short training and step, with no L-BFGS after a training.
method:
  arrival: none
  short_optimizer: {lr: 1.173e-3, final_lr: 4.47e-5, beta1: 0.8295, beta2: 0.9944}
  step_std: 0.01

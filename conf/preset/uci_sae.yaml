# @package _global_
defaults:
  - uci_map
  - _self_

# The SAE paper's short training and step, with no L-BFGS after a training.
method:
  arrival: none
  short_epochs: 5
  short_optimizer: {lr: 2.724e-3, final_lr: 1.518e-4, beta1: 0.8109, beta2: 0.9959}
  step_std: 0.01

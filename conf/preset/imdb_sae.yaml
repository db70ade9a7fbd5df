# @package _global_
defaults:
  - imdb_map
  - _self_

# The SAE paper's short training and step, with no L-BFGS after a training.
method:
  arrival: none
  short_optimizer: {lr: 2.392e-3, final_lr: 1.43e-5, beta1: 0.8961, beta2: 0.9994}
  step_std: 0.02

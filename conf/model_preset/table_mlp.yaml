# @package _global_
# With one hidden layer, the learned noise explains away what the mean should fit.
model:
  hidden: [32, 32]
  activation: gelu

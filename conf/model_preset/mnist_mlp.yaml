# @package _global_
# The Gibbs paper's network.
model:
  hidden: [10, 10, 10]
  activation: sigmoid

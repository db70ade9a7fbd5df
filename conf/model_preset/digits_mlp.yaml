# @package _global_
model:
  hidden: [32]
  activation: tanh

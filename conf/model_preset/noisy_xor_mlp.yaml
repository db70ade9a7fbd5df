# @package _global_
model:
  hidden: [2]
  activation: sigmoid

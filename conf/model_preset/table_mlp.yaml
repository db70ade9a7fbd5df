# @package _global_
model:
  hidden: auto
  activation: gelu

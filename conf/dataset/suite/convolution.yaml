# @package _global_
# A convolution on the same pictures.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: cnn

dataset:
  name: convolution
prior:
  variance: 0.5

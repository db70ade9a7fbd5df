# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: alexnet

dataset:
  kind: cifar10_c
prior:
  variance: 0.05

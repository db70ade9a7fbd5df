# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: resnet20

dataset:
  kind: cifar10
prior:
  variance: 0.2

# @package _global_
# Logistic regression on 30 correlated inputs.
defaults:
  - /schema/dataset@dataset: suite
  - _self_
  - override /model: mlp

dataset:
  name: logistic
model:
  hidden: []
prior:
  variance: 1.0

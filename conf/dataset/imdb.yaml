# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: cnn_lstm

dataset:
  kind: imdb
prior:
  variance: 1.0

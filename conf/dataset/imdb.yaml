# @package _global_
defaults:
  - /schema/dataset@dataset: plain
  - _self_
  - override /model: cnn_lstm

dataset:
  kind: imdb
  # SAE's authors appear to have trained on all the reviews, where HMC's took the first 20,000.
  train_size: 25000
prior:
  variance: 1.0

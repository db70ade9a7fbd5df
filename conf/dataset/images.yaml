# @package _global_
# Your own pictures: a folder with a subfolder for each class.
defaults:
  - /schema/dataset@dataset: images
  - _self_
  - override /model: lenet
  - override /method: auto

prior:
  variance: auto

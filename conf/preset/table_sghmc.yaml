# @package _global_
method:
  budget: 6000
  map_epochs: 300
  burn_in: 100

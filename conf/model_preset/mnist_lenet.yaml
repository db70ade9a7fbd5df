# @package _global_
# The Gibbs paper's variance of 10 suits only its small sigmoid network.
prior:
  variance: 0.05

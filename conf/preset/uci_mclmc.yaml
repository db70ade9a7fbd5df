# @package _global_
# A gradient is cheap here, and a learned noise takes long to settle.
method:
  usual_budget: 80000
  chains: 4

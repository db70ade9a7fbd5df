# @package _global_
method:
  usual_budget: 6000

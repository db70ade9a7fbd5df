# @package _global_
# An epoch of a small table is only a few steps.
method:
  usual_epochs: 300

# @package _global_
defaults:
  - table_deep_ensemble
  - _self_

# Members that have not caught up with their anchors make the intervals far too wide.
method:
  short_epochs: 50

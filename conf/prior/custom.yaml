# Your own distribution of a weight.
_target_: bdlrun.priors.Custom
kind: custom
variance: 1.0
scaling: none
layers: {}
mean: zero
factory: null
options: {}

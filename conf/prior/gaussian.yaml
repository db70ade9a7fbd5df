# Gaussian weights.
_target_: bdlrun.priors.Gaussian
kind: gaussian
variance: 1.0
scaling: none
layers: {}
mean: zero

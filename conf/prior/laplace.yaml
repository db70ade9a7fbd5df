# Laplace weights: more near the mean, and more far from it.
_target_: bdlrun.priors.Laplace
kind: laplace
variance: 1.0
scaling: none
layers: {}
mean: zero

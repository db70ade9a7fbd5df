# Gaussian weights.
defaults:
  - /schema/prior@_here_: bdlrun.bayes.priors.gaussian.GaussianPrior
  - _self_

kind: gaussian

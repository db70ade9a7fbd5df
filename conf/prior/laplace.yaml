# Laplace weights: more near the mean, and more far from it.
defaults:
  - /schema/prior@_here_: bdlrun.bayes.priors.laplace.LaplacePrior
  - _self_

kind: laplace

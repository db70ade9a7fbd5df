# Categorical for classes, Gaussian for quantities, and Bernoulli for several labels.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.base.Likelihood
  - _self_

kind: auto

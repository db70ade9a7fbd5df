# A count. The output is the logarithm of its rate.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.poisson.Poisson
  - _self_

kind: poisson

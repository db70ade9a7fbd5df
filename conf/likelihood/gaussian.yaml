# A quantity with Gaussian noise.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.gaussian.Gaussian
  - _self_

kind: gaussian

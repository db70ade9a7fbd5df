# Your own distribution of the target.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.custom.CustomLikelihood
  - _self_

kind: custom

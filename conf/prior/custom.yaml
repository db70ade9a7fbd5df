# Your own distribution of a weight.
defaults:
  - /schema/prior@_here_: bdlrun.bayes.priors.custom.CustomPrior
  - _self_

kind: custom

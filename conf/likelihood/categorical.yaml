# A logit for each class.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.categorical.Categorical
  - _self_

kind: categorical

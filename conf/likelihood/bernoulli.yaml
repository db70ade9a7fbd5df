# A logit for each label that is 0 or 1.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.bernoulli.Bernoulli
  - _self_

kind: bernoulli

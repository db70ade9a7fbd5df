# Weights with heavy tails.
defaults:
  - /schema/prior@_here_: bdlrun.bayes.priors.student_t.StudentTPrior
  - _self_

kind: student_t

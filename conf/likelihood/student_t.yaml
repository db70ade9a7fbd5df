# A quantity whose noise has heavy tails.
defaults:
  - /schema/likelihood@_here_: bdlrun.bayes.likelihoods.student_t.StudentT
  - _self_

kind: student_t

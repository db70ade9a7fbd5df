# Weights with heavy tails.
_target_: bdlrun.priors.StudentT
kind: student_t
variance: 1.0
scaling: none
layers: {}
mean: zero
df: 4.0

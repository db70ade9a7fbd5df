# A quantity whose noise has heavy tails.
_target_: bdlrun.likelihoods.StudentT
kind: student_t
noise_std: null
df: 4.0

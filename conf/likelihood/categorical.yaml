# A logit for each class.
_target_: bdlrun.likelihoods.Categorical
kind: categorical
noise_std: null

# A logit for each label that is 0 or 1.
_target_: bdlrun.likelihoods.Bernoulli
kind: bernoulli
noise_std: null

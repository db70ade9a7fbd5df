# A count. The output is the logarithm of its rate.
_target_: bdlrun.likelihoods.Poisson
kind: poisson
noise_std: null

# A quantity with Gaussian noise.
_target_: bdlrun.likelihoods.Gaussian
kind: gaussian
noise_std: null

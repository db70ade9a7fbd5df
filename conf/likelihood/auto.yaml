# Categorical for classes, Gaussian for quantities, and Bernoulli for several labels.
_target_: bdlrun.likelihoods.Auto
kind: auto
noise_std: null

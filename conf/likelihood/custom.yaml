# Your own distribution of the target.
_target_: bdlrun.likelihoods.Custom
kind: custom
noise_std: null
function: null
outputs: 1
options: {}

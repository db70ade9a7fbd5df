# Your own init and step.
_target_: bdlrun.methods.custom.Custom
kind: custom
module: null
name: null
steps: null
burn_in: null
chains: null
budget: null
is_mcmc: null
compile: null
options: {}

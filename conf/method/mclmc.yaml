# Microcanonical Langevin Monte Carlo.
_target_: bdlrun.methods.MCLMC
kind: mclmc
temperature: 1.0
arrival: auto
budget: null
usual_budget: 4000
chains: null
warmup: 0.2
energy_variance: 0.0005
compile: null

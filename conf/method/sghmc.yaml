# Cyclical, preconditioned stochastic-gradient HMC.
_target_: bdlrun.methods.SGHMC
kind: sghmc
arrival: auto
batch_size: 64
optimizer: {lr: 0.01, final_lr: 1.0e-05, beta1: 0.9, beta2: 0.999}
group_size: null
compile: null
budget: null
usual_budget: 1000
search_lr: true
chains: 2
map_epochs: null
burn_in: null
cycle_epochs: 5
lr: auto
temperature: 1.0
friction: 0.05
damping: 10.0

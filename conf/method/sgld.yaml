# Stochastic-gradient Langevin dynamics.
_target_: bdlrun.methods.SGLD
kind: sgld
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
cycle_epochs: 0
lr: auto
temperature: 1.0

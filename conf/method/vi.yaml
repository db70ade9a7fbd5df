# Mean-field variational inference.
_target_: bdlrun.methods.VI
kind: vi
arrival: auto
batch_size: 64
optimizer: {lr: 0.01, final_lr: 1.0e-05, beta1: 0.9, beta2: 0.999}
group_size: null
compile: null
budget: null
usual_budget: 1000
search_lr: true
chains: 1
draws: 1000
temperature: auto
lr: auto

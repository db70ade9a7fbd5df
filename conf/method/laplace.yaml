# The linearised Laplace approximation.
_target_: bdlrun.methods.Laplace
kind: laplace
temperature: 1.0
arrival: auto
batch_size: 64
optimizer: {lr: 0.01, final_lr: 1.0e-05, beta1: 0.9, beta2: 0.999}
group_size: null
compile: null
budget: null
usual_budget: 1000
search_lr: true
chains: 4
draws: 250
weights: auto
curvature: auto
directions: 16

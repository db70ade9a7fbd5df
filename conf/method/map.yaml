# One network at a mode of the posterior.
_target_: bdlrun.methods.MAP
kind: map
arrival: auto
batch_size: 64
optimizer: {lr: 0.01, final_lr: 1.0e-05, beta1: 0.9, beta2: 0.999}
group_size: null
compile: null
epochs: null
usual_epochs: 100
holdout: 0.1

# Anchored ensembles.
_target_: bdlrun.methods.AE
kind: ae
temperature: 1.0
arrival: auto
batch_size: 64
optimizer: {lr: 0.01, final_lr: 1.0e-05, beta1: 0.9, beta2: 0.999}
group_size: null
compile: null
epochs: null
usual_epochs: 100
holdout: 0.1
budget: null
usual_budget: 1000
perturb_targets: false

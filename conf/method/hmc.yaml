# Full-batch Hamiltonian Monte Carlo.
_target_: bdlrun.methods.HMC
kind: hmc
temperature: 1.0
arrival: auto
iterations: null
warmup: null
chains: 4
leapfrog_steps: 60
jitter: 0.5
step_size: 0.001
target_acceptance: 0.75
adapt_mass: true
start: init

# Full-batch Hamiltonian Monte Carlo.
_target_: bdlrun.methods.HMC
kind: hmc
temperature: 1.0
arrival: auto
iterations: null
warmup: null
chains: 4
leapfrog_steps: auto
max_leapfrog_steps: 1024
jitter: 0.5
step_size: 0.001
target_acceptance: 0.8
adapt_mass: true
start: init
compile: null

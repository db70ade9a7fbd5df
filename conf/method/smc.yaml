# Sequential Monte Carlo with adaptive tempering.
_target_: bdlrun.methods.SMC
kind: smc
temperature: 1.0
budget: 2000000
chains: 4
particles: 128
ess_share: 0.9
moves: 2
leapfrog_steps: 8
jumps: 4
compile: null

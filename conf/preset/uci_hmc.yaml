# @package _global_
# The learned noise gets very small, and HMC's step with it. So trajectories must be long.
method:
  chains: 8
  iterations: 400
  leapfrog_steps: 1500

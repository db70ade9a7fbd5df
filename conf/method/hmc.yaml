# Full-batch Hamiltonian Monte Carlo.
defaults:
  - /schema/method@_here_: bdlrun.methods.hmc.Hmc

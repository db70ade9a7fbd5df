# Full-batch Hamiltonian Monte Carlo.
defaults:
  - /schema/method@_here_: hmc

# Cyclical, preconditioned stochastic-gradient HMC.
defaults:
  - /schema/method@_here_: sghmc

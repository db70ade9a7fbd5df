# Cyclical, preconditioned stochastic-gradient HMC.
defaults:
  - /schema/method@_here_: bdlrun.methods.sghmc.Sghmc

# Stochastic-gradient Langevin dynamics.
defaults:
  - /schema/method@_here_: bdlrun.methods.sgld.Sgld

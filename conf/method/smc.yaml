# Microcanonical Langevin Monte Carlo.
defaults:
  - /schema/method@_here_: bdlrun.methods.smc.Smc

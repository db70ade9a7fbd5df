# Sequential Monte Carlo with adaptive tempering.
defaults:
  - /schema/method@_here_: bdlrun.methods.smc.Smc

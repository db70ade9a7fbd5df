# Blocked Metropolis-within-Gibbs.
defaults:
  - /schema/method@_here_: bdlrun.methods.gibbs.sampler.Gibbs

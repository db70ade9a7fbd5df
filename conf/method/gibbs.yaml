# Blocked Metropolis-within-Gibbs.
defaults:
  - /schema/method@_here_: gibbs

# One network at a mode of the posterior.
defaults:
  - /schema/method@_here_: map

# The linearised Laplace approximation.
defaults:
  - /schema/method@_here_: bdlrun.methods.laplace.Laplace

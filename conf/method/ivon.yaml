# A mixture of IVON fits.
defaults:
  - /schema/method@_here_: bdlrun.methods.ivon.Ivon

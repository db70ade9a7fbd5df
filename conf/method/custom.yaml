# Your own init and step.
defaults:
  - /schema/method@_here_: bdlrun.methods.custom.CustomMethod

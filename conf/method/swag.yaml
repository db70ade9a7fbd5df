# SWAG, and with several chains MultiSWAG.
defaults:
  - /schema/method@_here_: bdlrun.methods.swag.Swag

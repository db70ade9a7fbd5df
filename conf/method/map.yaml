# One network at a mode of the posterior.
defaults:
  - /schema/method@_here_: bdlrun.methods.map.MaximumAPosteriori

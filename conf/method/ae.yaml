# Anchored ensembles.
defaults:
  - /schema/method@_here_: bdlrun.methods.ae.AnchoredEnsemble

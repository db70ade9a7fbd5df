# Sequential anchored ensembles.
defaults:
  - /schema/method@_here_: bdlrun.methods.sae.SequentialAnchoredEnsemble

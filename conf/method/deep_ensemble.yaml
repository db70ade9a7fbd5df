# MAP fits from different initialisations.
defaults:
  - /schema/method@_here_: bdlrun.methods.deep_ensemble.DeepEnsemble

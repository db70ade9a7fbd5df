# MAP fits from different initialisations.
defaults:
  - /schema/method@_here_: deep_ensemble

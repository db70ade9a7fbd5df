# Anchored ensembles.
defaults:
  - /schema/method@_here_: ae

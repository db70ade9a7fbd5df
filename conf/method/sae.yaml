# Sequential anchored ensembles.
defaults:
  - /schema/method@_here_: sae

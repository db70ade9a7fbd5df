# Mean-field variational inference.
defaults:
  - /schema/method@_here_: bdlrun.methods.vi.MeanField

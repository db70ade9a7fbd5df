# Your own nn.Module.
defaults:
  - /schema/model@_here_: custom

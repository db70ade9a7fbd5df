# A classification network of torchvision, with its weights or yours.
defaults:
  - /schema/model@_here_: torchvision

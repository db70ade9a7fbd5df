defaults:
  - /schema/model@_here_: mlp

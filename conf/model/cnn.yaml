defaults:
  - /schema/model@_here_: plain
  - _self_

kind: cnn

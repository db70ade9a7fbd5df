# The method that suits the problem's size.
_target_: bdlrun.methods.Auto
kind: auto
temperature: 1.0
seconds: 60.0
tolerance: 0.03
budget: null

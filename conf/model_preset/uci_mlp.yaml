# @package _global_
# As in preset/uci_hmc.yaml.
reference_hmc:
  chains: 8
  iterations: 400
  leapfrog_steps: 1500

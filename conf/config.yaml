# Later entries win, and the command line wins over all of them.
# A key's default stands in its class: in bdlrun/settings, or in the class that library.yaml names.
# The files here hold only what a dataset, a preset or an experiment changes.
# `bdlrun --cfg job` prints the result.
defaults:
  - schema/config@_global_
  - _self_
  - model: mlp
  - prior: gaussian
  - likelihood: auto
  - method: sae
  - method@reference_hmc: hmc
  - dataset: digits
  - optional model_preset: ${preset_file:${dataset}_${model}}
  - optional preset: ${preset_file:${dataset}_${method}}
  - experiment: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run's folder follows from its settings, so Hydra makes none of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${expanduser:${output_dir}}/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  callbacks:
    sweep_start:
      _target_: bdlrun.cli.sweep.SweepStart

channels:
  - conda-forge
  - nodefaults
dependencies:
  - slurm

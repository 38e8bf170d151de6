# To build Kueue, for make test-kueue.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - go-nocgo=1.26

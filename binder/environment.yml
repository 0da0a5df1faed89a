channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pytorch-cpu>=2.13,<2.15 # the build that pip would choose brings several GB of CUDA

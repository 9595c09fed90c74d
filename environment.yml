# For a Linux host with NVIDIA GPUs (driver for CUDA 12). From the checkout: conda env create -f environment.yml
# RAPIDS and TensorFlow come from pip, where their CUDA libraries resolve together. About 11 GB.
name: manyfit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - --editable .[gpu]

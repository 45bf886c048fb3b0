# What `tools/dev clients` makes its venvs with. This Python is older than the tests' one, as many users' is.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - uv==0.14.0

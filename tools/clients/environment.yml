# `tools/dev clients` makes its venvs with this. The Python is older than that of the tests, as many users' is.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - uv==0.14.0

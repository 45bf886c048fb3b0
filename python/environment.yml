# What the Python package and its tests need. `tools/dev python` installs it. PyTorch has the version of the LibTorch in
# ../environment.yml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu*
  - pybind11=3
  - numpy=2
  - pip
  - pip:
      - accelerate==1.16.0
      - bitsandbytes==0.51.0
      - datasets==5.2.0
      - mypy==2.3.1
      - peft==0.22.0
      - prodigyopt==1.1.2
      - pytest==9.2.0
      - schedulefree==1.4.1
      - scikit-build-core==1.2.1
      - transformers==5.27.1
      - trl==1.21.0
      - wandb==0.32.0

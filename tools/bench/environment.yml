# The packages of the peers, DeepSpeed and PyTorch. `tools/dev bench` installs them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu*
  - gperftools=2.18.1
  - gxx=15
  - ninja=1.13
  - numpy=2
  - safetensors
  - matplotlib-base=3
  - pip
  - pip:
      - accelerate==1.16.0
      - bitsandbytes==0.51.0
      - datasets==5.2.0
      - deepspeed==0.19.6
      - peft==0.22.0
      - prodigyopt==1.1.2
      - schedulefree==1.4.1
      - transformers==5.27.1
      - trl==1.21.0

# Everything that building, testing and linting need. tools/dev installs it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.1=cpu*
  - gxx_linux-64=15
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - libboost-devel=1.91
  - nlohmann_json=3.12
  - libhwy=1.4
  - onednn=3.13
  - pcre2=10
  - xxhash=0.8
  - mpich=5
  - cli11=2.7
  - doctest=2.5
  - clang-tools=22.1
  - clang-22=22.1  # for the builtin headers that clang-tidy needs
  - ruff=0.16
  - mypy=2.3

# What `tools/dev fuzz` installs.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22.1
  - compiler-rt=22.1
  - llvm-tools=22.1

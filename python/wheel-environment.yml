# What a wheel is built with. The compiler and the C library are old, so that it runs on any system that has GCC 12's C++
# library, as Debian 12 and Ubuntu 22.04 do.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=12
  - sysroot_linux-64=2.28
  - libboost-devel=1.91
  - nlohmann_json=3.12
  - libhwy=1.4
  - pcre2=10
  - xxhash=0.8
  - cli11=2.7

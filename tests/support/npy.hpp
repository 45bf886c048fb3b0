// Writes NumPy's .npy format, version 1.
#pragma once

#include <string>

namespace drawbar::test {

inline std::string npy_bytes(const std::string& type, const std::string& shape, const std::string& values) {
  std::string header = "{'descr': '" + type + "', 'fortran_order': False, 'shape': " + shape + ", }";
  header.resize(117, ' ');
  return std::string("\x93NUMPY\x01\x00\x76\x00", 10) + header + "\n" + values;
}

}  // namespace drawbar::test

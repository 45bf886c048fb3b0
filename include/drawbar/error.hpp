#pragma once

#include <stdexcept>

namespace drawbar {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An error that the user can fix in a config, a flag or a file. The message says how. Programs exit with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

// An error that follows from another rank's exit or failure. The cause is in that rank's error.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace drawbar

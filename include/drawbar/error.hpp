#pragma once

#include <stdexcept>

namespace drawbar {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The user can fix it in a config, a flag or a file, and the message says how. Programs exit with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

// Another rank ended or failed first; the cause lies there.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace drawbar

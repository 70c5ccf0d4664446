#pragma once

#include <stdexcept>

namespace whelp {

/// Any failure. The message names the cause and, where there is one, the remedy.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A failure that the caller can mend by giving other files, options or text.
class __attribute__((visibility("default"))) InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace whelp

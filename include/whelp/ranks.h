#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "whelp/error.h"

// Several processes, the ranks, can share the steps of one run. train() joins those that mpirun or srun has started.

namespace whelp {

/// Ranks that train() starts by itself, on this machine.
struct LocalRanks {
  /// With the calling process, which is rank 0.
  int64_t count = 1;
  /// Each of the others is this program again, with these arguments. They must lead it to the same call, and to no
  /// other.
  std::vector<std::string> arguments;
};

/// 0 unless this process was started as one of the other ranks.
int own_rank();

/// What the other ranks throw when a run fails and rank 0 knows why. That one throws the cause, so these need not be
/// shown.
class __attribute__((visibility("default"))) RelayedError : public Error {
 public:
  RelayedError(const Phrase& message, bool from_input) : Error(message), is_input_error(from_input) {}

  /// The cause is an InputError.
  bool is_input_error;
};

}  // namespace whelp

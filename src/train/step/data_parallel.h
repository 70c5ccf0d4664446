#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace whelp {

/// One rank's part in data-parallel steps.
struct DataParallel {
  /// Where the ranks' gradients are summed.
  enum class AllReduce : uint8_t { none, on_host, on_device };

  /// Each rank takes a run of a step's sequences. Their sizes differ by one at most, and rank 0's is the largest.
  [[nodiscard]] int64_t begin(int64_t sequences) const { return ceil_div(sequences * rank, ranks); }
  [[nodiscard]] int64_t end(int64_t sequences) const { return ceil_div(sequences * (rank + 1), ranks); }
  [[nodiscard]] int64_t largest_share(int64_t sequences) const { return ceil_div(sequences, ranks); }

  int rank = 0;
  int ranks = 1;
  AllReduce all_reduce = AllReduce::none;
  /// Large enough to use a link's bandwidth, and small enough for the first all-reduce to start early.
  int64_t bucket_bytes = int64_t{25} << 20;
};

}  // namespace whelp

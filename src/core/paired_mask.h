#pragma once

#include "core/dropout_mask.h"

// The dropout mask of op::ReluGate. Hashing bounds a kernel over so many neurons, so two neighbours share one hash: the
// even column is judged by its upper half, and the odd one by its lower. The rate is kept to 2^-16.

namespace whelp {

struct KeptPair {
  bool even, odd;
};

/// Of the columns 2 · pair and 2 · pair + 1.
constexpr KeptPair kept_pair(const DropoutRow& row, uint32_t pair) {
  const uint32_t hash = scramble(pair, row.offset, row.salt);
  return {hash >= row.threshold, hash << 16 >= row.threshold};
}

constexpr bool keeps_in_pair(const DropoutRow& row, uint32_t column) {
  const KeptPair kept = kept_pair(row, column / 2);
  return column % 2 == 0 ? kept.even : kept.odd;
}

}  // namespace whelp

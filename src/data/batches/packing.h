#pragma once

#include <vector>

#include "data/batches/examples.h"
#include "data/tokens/prepared.h"

namespace whelp {

/// A row, or a part of one, that fits a sequence: `length` tokens from `start` on, each with the next as its target.
struct Piece {
  int64_t start = 0;
  int32_t length = 0;
  /// How many of those targets are labels.
  int32_t labels = 0;
};

/// Packs one piece or more into sequences, each piece whole and with positions from 0.
///
/// Which lengths share a sequence is decided once, so every epoch has as many steps and any step's batch is found
/// directly. Each epoch shuffles the sequences, and the pieces of each length among their places.
std::unique_ptr<Examples> pack(const Prepared& rows, std::vector<Piece> pieces, const SequenceLayout& layout);

}  // namespace whelp

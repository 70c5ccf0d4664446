#pragma once

#include <vector>

#include "graph/graph.h"

// Some devices cannot address a large tensor at once: WebGPU promises only 128 MiB. Such a tensor is placed in equal
// pieces and a remainder, and the back end runs its kernels piece by piece. The graph does not change.

namespace whelp {

/// Pieces are cut at multiples of this many rows, or elements of a vector. So whatever has an entry for each of those
/// rows can be cut at the same places and stay aligned.
constexpr int64_t kPieceRows = 64;

/// For each value, the bytes of a piece: all of them if it is no larger than `max_bytes`. Activations are cut between
/// sequences where that is possible; a variable is cut alike in every graph.
std::vector<int64_t> piece_bytes_of(const Graph& graph, int64_t max_bytes);

/// The sizes of all the pieces.
std::vector<int64_t> cut_into_pieces(int64_t bytes, int64_t piece_bytes);

}  // namespace whelp

#pragma once

#include "backends/cpu/gemm/local_gemm.h"
#include "backends/cpu/simd/blocks.h"

namespace whelp::cpu {

inline BlockView blocks_of(const Operand& matrix) {
  return {data<std::byte>(matrix), matrix.row_bytes(), matrix.dtype};
}

/// sums [m, n] = x [m, k] · blocksᵀ, or x · blocks if it is `transposed`.
struct BlockGemm {
  View x;
  BlockView blocks;
  Floats sums;
  int64_t m, n, k;
  bool transposed = false;
};

/// GEMMs within one thread's task that do not round x. The blocks are dequantized a tile at a time, into the cache.
class DequantizingGemm {
 public:
  /// The largest n. It is whole blocks of any type.
  static constexpr int64_t kMostColumns = 256;

  DequantizingGemm(Scratch& scratch, int parts, Machine machine);

  void operator()(const Instruction& call, int part, const BlockGemm& gemm) const;

 private:
  Machine machine_;
  LocalGemm multiply_;
  Scratch::Arrays tiles_;
};

}  // namespace whelp::cpu

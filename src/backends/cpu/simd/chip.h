#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

// What the back end asks of the processor.

namespace whelp::cpu {

std::string chip_name();

/// As many as OpenMP would use, but no more than the container's share of processor time keeps busy.
int usable_cores();

/// Asks for huge pages, where the system has them. A pass over the weights then misses the TLB far less often.
void prefer_huge_pages(std::span<std::byte> memory);

enum class Vectors : uint8_t {
  portable,  // those that all chips of this family have
  avx2,
  widest,
};

/// ONEDNN_MAX_CPU_ISA=AVX2 holds the back end's own SIMD code to AVX2 too.
Vectors usable_vectors();

/// Whether GEMMs are faster in bf16 than in f32.
bool has_fast_bf16();

/// While it lives, this thread takes denormals as 0. On some chips each would cost a hundred cycles, and the tails of
/// softmaxes and of AdamW's averages are full of them.
class FlushDenormals {
 public:
  FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals();

 private:
  [[maybe_unused]] uint32_t saved_mode_ = 0;
};

}  // namespace whelp::cpu

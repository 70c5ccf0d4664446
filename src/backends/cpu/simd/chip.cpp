#include "backends/cpu/simd/chip.h"

#include <hwy/targets.h>
#include <hwy/timer.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/system.h"

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace whelp::cpu {

std::string chip_name() {
  std::array<char, 100> text{};
  if (!hwy::platform::GetCpuString(text.data())) return "CPU";
  std::string name = text.data();
  name.erase(name.find_last_not_of(' ') + 1);
  return name.erase(0, name.find_first_not_of(' '));
}

int usable_cores() { return static_cast<int>(std::min<int64_t>(omp_get_max_threads(), group_limits().cores)); }

void prefer_huge_pages([[maybe_unused]] std::span<std::byte> memory) {
#ifdef __linux__
  constexpr size_t kHugePage = size_t{2} << 20;
  void* first = memory.data();
  size_t bytes = memory.size();
  // It is only advice, so a refusal is no error.
  if (std::align(kHugePage, kHugePage, first, bytes) != nullptr)
    madvise(first, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
}

#ifdef __x86_64__
namespace {

bool has(dnnl_cpu_isa_t isa) { return (dnnl_get_effective_cpu_isa() & isa) == isa; }

}  // namespace

Vectors usable_vectors() {
  const bool runs_avx2 = (hwy::SupportedTargets() & HWY_AVX2) != 0;
  return runs_avx2 && !has(dnnl_cpu_isa_avx512_core) ? Vectors::avx2 : Vectors::widest;
}

bool has_fast_bf16() {
  // Without AMX, Intel's chips do no more in a cycle with bf16 than with f32.
  return has(dnnl_cpu_isa_avx512_core_amx) ||
         (has(dnnl_cpu_isa_avx512_core_bf16) && chip_name().find("AMD") != std::string::npos);
}

FlushDenormals::FlushDenormals() : saved_mode_(_mm_getcsr()) {
  _mm_setcsr(saved_mode_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_mode_); }
#elif defined(__aarch64__)
namespace {

constexpr uint64_t kFlushToZero = uint64_t{1} << 24;

uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

}  // namespace

Vectors usable_vectors() { return Vectors::widest; }
bool has_fast_bf16() { return false; }

FlushDenormals::FlushDenormals() : saved_mode_(static_cast<uint32_t>(float_mode())) {
  set_float_mode(saved_mode_ | kFlushToZero);
}
FlushDenormals::~FlushDenormals() { set_float_mode(saved_mode_); }
#else
Vectors usable_vectors() { return Vectors::widest; }
bool has_fast_bf16() { return false; }

FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

}  // namespace whelp::cpu

#include "backends/cpu/chip.h"

#include <hwy/timer.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>

#include "core/system.h"

#ifdef __SSE2__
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

bool has_fast_bf16() {
  const auto has = [](dnnl_cpu_isa_t isa) { return (dnnl_get_effective_cpu_isa() & isa) == isa; };
  // Without AMX, Intel's chips do no more in a cycle with bf16 than with f32.
  return has(dnnl_cpu_isa_avx512_core_amx) ||
         (has(dnnl_cpu_isa_avx512_core_bf16) && chip_name().find("AMD") != std::string::npos);
}

#ifdef __SSE2__
FlushDenormals::FlushDenormals() : saved_mode_(_mm_getcsr()) {
  _mm_setcsr(saved_mode_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_mode_); }
#else
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

}  // namespace whelp::cpu

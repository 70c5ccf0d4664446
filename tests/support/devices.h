#pragma once

#include <cmath>
#include <cstdlib>
#include <memory>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "device/registry.h"
#include "whelp/error.h"

namespace whelp::testing {

/// A back end with one set of switches.
struct Target {
  std::string label;
  std::string device;
  DeviceOptions options;

  /// Null where this machine lacks it, which only CUDA may. WHELP_TEST_DEVICE=cuda turns that into a failure too.
  [[nodiscard]] std::unique_ptr<Device> open() const {
    try {
      return open_device(device, options);
    } catch (const InputError&) {
      const char* required = std::getenv("WHELP_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
      if (device != "cuda" || (required != nullptr && device == required)) throw;
      return nullptr;
    }
  }

  friend void PrintTo(const Target& target, std::ostream* out) { *out << target.label; }
};

inline std::vector<Target> tuned_targets() {
  return {{"cpu", "cpu", {}},
          {"cpu_portable", "cpu", {.portable = true, .threads = 3}},
          {"cuda", "cuda", {}},
          {"cuda_deterministic", "cuda", {.deterministic = true}},
          {"cuda_portable", "cuda", {.portable = true}},
          {"webgpu", "webgpu", {}},
          {"webgpu_portable", "webgpu", {.deterministic = true, .portable = true}}};
}

/// ‖actual − expected‖ / ‖expected‖. An expected infinity or NaN must be there; any other gives a NaN or infinity.
inline double relative_error(std::span<const double> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) return NAN;
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(expected[i]) ? std::isnan(actual[i]) : std::isinf(expected[i]) && actual[i] == expected[i]) continue;
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(size > 0 ? difference / size : difference);
}

}  // namespace whelp::testing

#include "device_flags.h"

namespace whelp::app {

std::vector<Flag> with_device_flags(std::vector<Flag> flags) {
  flags.insert(flags.end(),
               {{"device", "NAME", "auto, cpu, cuda[:N], webgpu[:N] or reference [auto]", "Device"},
                {"precision", "NAME", "auto, f32, bf16, f16 or fp8 [auto]", "Device"},
                {"threads", "N", "CPU threads; 0 means all cores", "Device"},
                {"deterministic", "", "Give the same bits on every run, at some cost in speed on a GPU", "Device"},
                {"portable", "", "Leave out the kernels for particular chips", "Device"}});
  return flags;
}

DeviceChoice device_choice(const Arguments& arguments) {
  constexpr int64_t kMaxThreads = 1024;
  return {.device = arguments.text("device").value_or("auto"),
          .precision = arguments.text("precision").value_or("auto"),
          .threads = static_cast<int>(arguments.integer("threads", 0, kMaxThreads).value_or(0)),
          .deterministic = arguments.on("deterministic"),
          .portable = arguments.on("portable")};
}

}  // namespace whelp::app

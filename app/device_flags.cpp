#include "device_flags.h"

#include <utility>

#include "setting_flags.h"

namespace whelp::app {

std::vector<Flag> with_device_flags(std::vector<Flag> flags) {
  return with_setting_flags(std::move(flags),
                            settings_named({"device", "precision", "threads", "deterministic", "portable"}));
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

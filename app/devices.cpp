#include "whelp/devices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"

namespace whelp::app {
namespace {

nlohmann::ordered_json as_json(const DeviceList& list) {
  nlohmann::ordered_json object{{"devices", nlohmann::ordered_json::array()},
                                {"unavailable", nlohmann::ordered_json::object()}};
  for (const DeviceDescription& device : list.devices) {
    object["devices"].push_back({{"id", device.id},
                                 {"name", device.name},
                                 {"memory_bytes", device.memory_bytes},
                                 {"precisions", device.precisions},
                                 {"features", device.features}});
  }
  for (const auto& [name, reason] : list.unavailable) object["unavailable"][name] = reason;
  return object;
}

ExitStatus run_devices(const Arguments& arguments) {
  const bool json = arguments.on("json");
  const DeviceList list = list_devices();
  if (json) {
    print_json(as_json(list));
    return kDone;
  }
  for (const DeviceDescription& device : list.devices) {
    std::vector<std::string> facts{fmt::format("{:.1f} GiB", static_cast<double>(device.memory_bytes) / (1 << 30)),
                                   fmt::format("{}", fmt::join(device.precisions, " or "))};
    facts.insert(facts.end(), device.features.begin(), device.features.end());
    print_result(fmt::format("{:<10} {}: {}\n", device.id, device.name, fmt::join(facts, ", ")));
  }
  for (const auto& [name, reason] : list.unavailable)
    print_result(fmt::format("{:<10} unavailable: {}\n", name, reason));
  return kDone;
}

}  // namespace

Command devices_command() {
  return {.name = "devices", .summary = "List what --device can name; `auto` takes the first", .run = run_devices};
}

}  // namespace whelp::app

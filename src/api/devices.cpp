#include "whelp/devices.h"

#include "device/registry.h"

namespace whelp {

DeviceList list_devices() {
  DeviceList list;
  std::vector<DeviceDescription> slow;
  for (const BackendStatus& backend : survey_backends()) {
    if (backend.devices.empty()) list.unavailable.push_back({backend.name, backend.problem});
    for (const DeviceInfo& info : backend.devices) {
      DeviceDescription description{info.id, info.name, info.memory_bytes, {}, info.features};
      for (const Precision precision : precisions_of(info)) description.precisions.emplace_back(format_as(precision));
      (info.is_slow ? slow : list.devices).push_back(std::move(description));
    }
  }
  list.devices.insert(list.devices.end(), slow.begin(), slow.end());
  return list;
}

}  // namespace whelp

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace whelp {

struct DeviceDescription {
  /// As DeviceChoice::device takes it.
  std::string id;
  std::string name;
  int64_t memory_bytes = 0;
  /// The first is what "auto" means.
  std::vector<std::string> precisions;
  std::vector<std::string> features;
};

struct UnavailableBackend {
  std::string name;
  std::string reason;
};

struct DeviceList {
  /// The first is what "auto" means.
  std::vector<DeviceDescription> devices;
  std::vector<UnavailableBackend> unavailable;
};

DeviceList list_devices();

}  // namespace whelp

#include "device/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"
#include "core/mentions.h"
#include "device/find_backend.h"

namespace whelp {
namespace {

constexpr std::array<std::string_view, 4> kBackends{"cuda", "webgpu", "cpu", "reference"};

BackendStatus survey(std::string_view name) {
  BackendStatus status{.name = std::string(name)};
  try {
    status.devices = find_backend(name).list();
    if (status.devices.empty()) status.problem = "it found no device";
  } catch (const Error& error) {
    status.problem = error.what();
  }
  return status;
}

bool offers(const DeviceInfo& device, std::string_view precision) {
  return std::ranges::any_of(precisions_of(device), [&](Precision own) { return format_as(own) == precision; });
}

std::unique_ptr<Device> open_fastest(const DeviceOptions& options, std::string_view precision) {
  std::vector<std::string> problems;
  for (const std::string_view name : kBackends) {
    BackendStatus status = survey(name);
    if (!status.devices.empty()) {
      const DeviceInfo& first = status.devices.front();
      // The CPU is the last resort, and is left to refuse the precision by name.
      if (first.is_slow || (precision != "auto" && !offers(first, precision) && name != "cpu")) continue;
      try {
        return find_backend(name).open(0, options);
      } catch (const InputError&) {
        throw;  // the user can mend this, and should not get a slower device instead
      } catch (const Error& error) {
        status.problem = error.what();
      }
    }
    problems.push_back(fmt::format("{}: {}", name, status.problem));
  }
  fail("no back end works here ({})", fmt::join(problems, "; "));
}

}  // namespace

std::vector<BackendStatus> survey_backends() {
  std::vector<BackendStatus> statuses(kBackends.size());
  std::ranges::transform(kBackends, statuses.begin(), survey);
  return statuses;
}

std::unique_ptr<Device> open_device(std::string_view name, const DeviceOptions& options, std::string_view precision) {
  if (name == "auto") return open_fastest(options, precision);

  const std::string_view backend = name.substr(0, name.find(':'));
  int index = 0;
  bool understood = std::ranges::find(kBackends, backend) != kBackends.end();
  if (backend.size() < name.size()) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + backend.size() + 1, end, index);
    understood = understood && parsed.ec == std::errc{} && parsed.ptr == end && index >= 0;
  }
  if (!understood)
    refuse("unknown device '{}': use auto, cpu, cuda[:N] or webgpu[:N]; {} lists them", name, command("devices"));

  const BackendStatus status = survey(backend);
  if (status.devices.empty()) refuse("device '{}' cannot be used: {}", name, status.problem);
  if (index >= std::ssize(status.devices)) {
    refuse("there is no device '{}': the last is {}", name, status.devices.back().id);
  }
  return find_backend(backend).open(index, options);
}

std::vector<Precision> precisions_of(const DeviceInfo& device) {
  std::vector<Precision> offered;
  offered.reserve(device.precisions.size() + 1);
  for (const DType dtype : device.precisions) offered.push_back({dtype});
  if (device.has_fp8) offered.push_back({DType::bf16, true});
  return offered;
}

Precision choose_precision(const DeviceInfo& device, std::string_view name) {
  const std::vector<Precision> offered = precisions_of(device);
  for (const Precision precision : offered) {
    if (name == "auto" || format_as(precision) == name) return precision;
  }
  refuse("device {} ({}) has no precision '{}'{}: use auto, {}", device.id, device.name, name,
         name == "fp8" ? ", which needs CUDA and sm_89 (Ada) or later" : "", fmt::join(offered, " or "));
}

}  // namespace whelp

#include "api/open_device.h"

#include "api/kernel_cache.h"
#include "core/error.h"
#include "core/mentions.h"
#include "core/system.h"
#include "device/registry.h"
#include "io/messages.h"

namespace whelp {

ChosenDevice open_device(const DeviceChoice& choice, const NoticeCallback& on_notice) {
  constexpr int kMaxThreads = 1024;
  if (choice.threads < 0 || choice.threads > kMaxThreads) {
    refuse("{} must be from 0 (all cores) to {}, not {}", option("threads"), kMaxThreads, choice.threads);
  }
  const DeviceOptions options{
      .deterministic = choice.deterministic, .portable = choice.portable, .threads = choice.threads};
  std::unique_ptr<Device> device = open_device(choice.device, options, choice.precision);
  const DeviceInfo& info = device->info();
  const Precision precision = choose_precision(info, choice.precision);
  if (choice.device == "auto" || choice.precision == "auto") {
    const bool fell_back = choice.device == "auto" && info.id == "cpu";
    notify(on_notice, "using {} ({}) in {}{}", info.id, info.name, precision,
           fell_back ? phrase(": no GPU will do (see {})", command("devices")) : "");
  }
  device->kernel_cache() = kernel_cache_in(cache_folder());
  auto cache = std::make_unique<TuningCache>(device->tuning(), cache_folder());
  return {std::move(device), precision, std::move(cache)};
}

}  // namespace whelp

#include "api/ranks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "core/mentions.h"
#include "core/system.h"
#include "device/registry.h"
#include "distributed/launch.h"
#include "distributed/system.h"
#include "io/messages.h"
#include "train/config/resolve.h"
#include "train/config/settings_table.h"

namespace whelp {
namespace {

/// The same on every rank, since the number of threads may change how a CPU rounds.
int share_of_cores(ProcessGroup& group) {
  const std::vector<int> cores = allowed_cores();
  const int64_t by_binding = std::ssize(cores) / group.local_peers(fmt::to_string(fmt::join(cores, " "))).count;
  int64_t least = std::min(by_binding, group_limits().cores / group.local_peers().count);
  for (const std::string& share : group.all_gather(fmt::to_string(least)))
    least = std::min<int64_t>(least, std::stoll(share));
  return static_cast<int>(std::max<int64_t>(least, 1));
}

/// Goes round the GPUs that are like the back end's first. A scheduler may show each rank only one.
std::string device_at(const std::string& backend, int local_rank) {
  std::vector<std::string> alike;
  if (local_rank == 0 || backend == "cpu" || backend == "reference") return backend;
  for (const BackendStatus& status : survey_backends()) {
    for (const DeviceInfo& device : status.devices) {
      if (status.name == backend && device.name == status.devices.front().name) alike.push_back(device.id);
    }
  }
  return alike.empty() ? backend : alike[local_rank % alike.size()];
}

/// A line for each thing that the ranks must have in common. Data may lie elsewhere on each.
std::string describe_shared_state(const PlannedRun& run) {
  const RunState state = run.first_state();
  std::string lines =
      fmt::format("data with the fingerprint {}\na checkpoint of step {} in its folder\nthe device {}\n",
                  state.fingerprint, state.step, quote(state.platform));
  for (const auto& [name, value] : values_of(run.settings)) {
    // The fingerprint covers what the last three lead to.
    if (name == "device" || name == "val" || name == "chat_template" || name == "template_date") continue;
    lines += fmt::format("{} = {}\n", name, describe(value));
  }
  return lines +
         fmt::format("{} parameters to train\nbatches of {}\n", run.summary().trainable_parameters, state.micro_batch);
}

}  // namespace

int own_rank() { return launched_rank(); }

ChosenDevice open_own_device(ProcessGroup& group, const DeviceChoice& wanted, const NoticeCallback& on_notice) {
  if (group.size() == 1) return open_device(wanted, on_notice);
  DeviceChoice choice = wanted;
  const int cores = share_of_cores(group);
  if (choice.threads == 0) choice.threads = cores;
  const int local_rank = group.local_peers().index;

  ChosenDevice first = group.is_main() ? open_device(choice, on_notice) : ChosenDevice{};
  const std::string id = group.broadcast(group.is_main() ? first.device->info().id : "");
  if (group.is_main()) return first;
  if (choice.device == "auto") choice.device = id.substr(0, id.find(':'));
  if (choice.device.find(':') == std::string::npos) choice.device = device_at(choice.device, local_rank);
  return open_device(choice, on_notice);
}

void check_all_can_read(const ProcessGroup& group, const RunRequest& request) {
  if (group.size() == 1) return;
  std::vector<std::filesystem::path> paths = request.data();
  if (const std::string& val = request.first_settings().val; !validation_share(val)) paths.emplace_back(val);
  for (const std::filesystem::path& path : paths) {
    if (std::error_code ignored; path == "-" || std::filesystem::is_other(path, ignored)) {
      refuse("each of the {} ranks reads the data, and {} can be read only once: save it to a file first", group.size(),
             path == "-" ? "standard input" : quote_path(path));
    }
  }
}

void check_agreement(const PlannedRun& run) {
  ProcessGroup& group = run.rank.group;
  if (group.size() == 1) return;
  const std::string shared = describe_shared_state(run);
  std::istringstream own(shared);
  std::istringstream first(group.broadcast(shared));
  for (std::string here, there; std::getline(own, here) && std::getline(first, there);) {
    if (here == there) continue;
    refuse(
        "this rank has {}, and rank 0 has {}. Give all ranks the same {}, the same files and the same kind of "
        "device, and an {} that they share",
        here, there, invocation(), option("out"));
  }
  // Rank 0 writes nothing until all agree.
  group.any(false);
}

}  // namespace whelp

#include "train/step/rank_setup.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/system.h"

namespace whelp {
namespace {

/// The first text of any rank that is not empty.
std::string first_obstacle(ProcessGroup& group, const std::string& own) {
  const std::vector<std::string> all = group.all_gather(own);
  const auto found = std::ranges::find_if_not(all, &std::string::empty);
  return found == all.end() ? "" : *found;
}

int64_t least_of_all(ProcessGroup& group, int64_t own) {
  for (const std::string& other : group.all_gather(fmt::to_string(own)))
    own = std::min<int64_t>(own, std::stoll(other));
  return own;
}

/// Gives the obstacle, if there is one. A link that lacks its library fails before its broadcast, and the ranks vote
/// there, so that none goes on to wait for another that never comes.
std::string link(ProcessGroup& group, Device& device) {
  struct Outvoted {
    std::string obstacle;
  };
  bool has_voted = false;
  const auto broadcast = [&](std::span<std::byte> bytes) {
    if (!std::exchange(has_voted, true)) {
      if (std::string obstacle = first_obstacle(group, ""); !obstacle.empty()) throw Outvoted{std::move(obstacle)};
    }
    const std::span letters(reinterpret_cast<char*>(bytes.data()), bytes.size());
    group.broadcast({letters.begin(), letters.end()}).copy(letters.data(), letters.size());
  };
  try {
    device.link(group.rank(), group.size(), broadcast);
    return "";
  } catch (const Outvoted& vote) {
    return vote.obstacle;
  } catch (const Error& error) {
    if (has_voted) throw;
    return first_obstacle(group, fmt::format("NCCL cannot be used ({})", error.what()));
  }
}

}  // namespace

RankSetup set_up_rank(ProcessGroup& group, Device& device) {
  RankSetup rank{group,
                 {group.rank(), group.size(),
                  group.size() > 1 ? DataParallel::AllReduce::on_host : DataParallel::AllReduce::none}};
  const DeviceInfo& info = device.info();
  const std::vector<std::string> ids = group.all_gather(info.link_id);
  if (group.is_launched() && std::ranges::none_of(ids, &std::string::empty)) {
    rank.obstacle = std::set(ids.begin(), ids.end()).size() < ids.size() ? "ranks share a GPU" : link(group, device);
    if (rank.obstacle.empty()) rank.data_parallel.all_reduce = DataParallel::AllReduce::on_device;
  }

  const int sharers = group.local_peers(info.link_id.empty() ? info.id : info.link_id).count;
  rank.available_bytes = least_of_all(group, std::max<int64_t>(device.available_bytes(), 0) / sharers);
  // What is offloaded cannot be paged out, so half is left for everything else.
  rank.host_bytes = least_of_all(group, available_host_memory() / 2 / group.local_peers().count);
  return rank;
}

}  // namespace whelp

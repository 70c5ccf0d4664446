#include "train/step/seat.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/system.h"

namespace whelp {
namespace {

/// The first text of any rank that is not empty.
std::string first_obstacle(Team& team, const std::string& own) {
  const std::vector<std::string> all = team.gather(own);
  const auto found = std::ranges::find_if_not(all, &std::string::empty);
  return found == all.end() ? "" : *found;
}

int64_t least_of_all(Team& team, int64_t own) {
  for (const std::string& other : team.gather(fmt::to_string(own))) own = std::min<int64_t>(own, std::stoll(other));
  return own;
}

/// Gives the obstacle, if there is one. A link that lacks its library fails before its broadcast, and the ranks vote
/// there, so that none goes on to wait for another that never comes.
std::string link(Team& team, Device& device) {
  struct Outvoted {
    std::string obstacle;
  };
  bool has_voted = false;
  const auto broadcast = [&](std::span<std::byte> bytes) {
    if (!std::exchange(has_voted, true)) {
      if (std::string obstacle = first_obstacle(team, ""); !obstacle.empty()) throw Outvoted{std::move(obstacle)};
    }
    const std::span letters(reinterpret_cast<char*>(bytes.data()), bytes.size());
    team.broadcast({letters.begin(), letters.end()}).copy(letters.data(), letters.size());
  };
  try {
    device.link(team.rank(), team.size(), broadcast);
    return "";
  } catch (const Outvoted& vote) {
    return vote.obstacle;
  } catch (const Error& error) {
    if (has_voted) throw;
    return first_obstacle(team, fmt::format("NCCL cannot be used ({})", error.what()));
  }
}

}  // namespace

Seat take_seat(Team& team, Device& device) {
  Seat seat{team, {team.rank(), team.size(), team.size() > 1 ? Sharing::Sums::on_host : Sharing::Sums::nowhere}};
  const DeviceInfo& info = device.info();
  const std::vector<std::string> ids = team.gather(info.link_id);
  if (team.is_launched() && std::ranges::none_of(ids, &std::string::empty)) {
    seat.obstacle = std::set(ids.begin(), ids.end()).size() < ids.size() ? "ranks share a GPU" : link(team, device);
    if (seat.obstacle.empty()) seat.sharing.sums = Sharing::Sums::on_device;
  }

  const int sharers = team.local_peers(info.link_id.empty() ? info.id : info.link_id).count;
  seat.available_bytes = least_of_all(team, std::max<int64_t>(device.available_bytes(), 0) / sharers);
  // What is offloaded cannot be paged out, so half is left for everything else.
  seat.host_bytes = least_of_all(team, available_host_memory() / 2 / team.local_peers().count);
  return seat;
}

}  // namespace whelp

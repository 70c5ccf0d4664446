#include "distributed/launch.h"

#include <charconv>

#include "core/error.h"
#include "core/mentions.h"
#include "core/system.h"
#include "distributed/mpi_transport.h"
#include "distributed/socket_transport.h"
#include "io/messages.h"

namespace whelp {
namespace {

constexpr int kMaxLocalRanks = 64;

Seconds rank_timeout() {
  constexpr int kUsual = 30;
  const std::string text = environment_value("WHELP_RANK_TIMEOUT");
  int seconds = kUsual;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (!text.empty() && (error != std::errc{} || end != text.data() + text.size() || seconds < 1)) {
    refuse("WHELP_RANK_TIMEOUT must be a whole number of seconds, at least 1, not {}", quote(text));
  }
  return Seconds(seconds);
}

}  // namespace

int launched_rank() {
  if (const auto parent = link_to_parent()) return parent->rank;
  return mpi_launch().value_or(MpiLaunch{}).rank;
}

ProcessGroup init_process_group(const LocalRanks& local) {
  if (local.count < 1 || local.count > kMaxLocalRanks) {
    refuse("{} must be from 1 to {}, not {}", option("devices"), kMaxLocalRanks, local.count);
  }
  const std::optional<ParentLink> parent = link_to_parent();
  const std::optional<MpiLaunch> launch = mpi_launch();
  if (!parent && !launch && local.count == 1) return {};

  const Seconds timeout = rank_timeout();
  if (parent) return {join_parent(*parent), "sockets", timeout};
  if (local.count == 1) return {join_through_mpi(*launch), "MPI", timeout};
  if (launch && launch->ranks > 1) {
    refuse("a launcher has started {} ranks already: leave out {}, and start one for each device", launch->ranks,
           option("devices"));
  }
  return {start_children(static_cast<int>(local.count), local.arguments), "sockets", timeout};
}

}  // namespace whelp

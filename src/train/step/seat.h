#pragma once

#include <string>

#include "device/device.h"
#include "distributed/team.h"
#include "train/step/sharing.h"

namespace whelp {

/// What the ranks settle before they plan, so that all make the same plans.
struct Seat {
  Team& team;
  Sharing sharing;
  /// The least that any rank has of its device's memory.
  int64_t available_bytes = 0;
  /// The least that any rank may offload to its host.
  int64_t host_bytes = 0;
  /// Why devices that could sum gradients by themselves do not.
  std::string obstacle;
};

/// Links the ranks' devices, if they can be.
Seat take_seat(Team& team, Device& device);

}  // namespace whelp

#pragma once

#include <string>

#include "device/device.h"
#include "distributed/process_group.h"
#include "train/step/data_parallel.h"

namespace whelp {

/// What the ranks settle before they plan, so that all make the same plans.
struct RankSetup {
  ProcessGroup& group;
  DataParallel data_parallel;
  /// The least that any rank has of its device's memory.
  int64_t available_bytes = 0;
  /// The least that any rank may offload to its host.
  int64_t host_bytes = 0;
  /// Why devices that could all-reduce gradients by themselves do not.
  std::string obstacle;
};

/// Links the ranks' devices, if they can be.
RankSetup set_up_rank(ProcessGroup& group, Device& device);

}  // namespace whelp

#pragma once

#include "api/open_device.h"
#include "distributed/process_group.h"
#include "train/run/planned_run.h"

// How the ranks of a run get ready. Each of these is called by all of them.

namespace whelp {

/// A GPU that the choice does not number is that of the local rank. Cores are shared out evenly.
ChosenDevice open_own_device(ProcessGroup& group, const DeviceChoice& wanted, const NoticeCallback& on_notice);

/// Refuses standard input and pipes, which only one of several ranks could read.
void check_all_can_read(const ProcessGroup& group, const RunRequest& request);

/// Refuses ranks that were given another run than rank 0, or would round its updates differently.
void check_agreement(const PlannedRun& run);

}  // namespace whelp

#pragma once

#include "api/open_device.h"
#include "distributed/team.h"
#include "train/run/job.h"

// How the ranks of a run get ready. Each of these is called by all of them.

namespace whelp {

/// A GPU that the choice does not number is that of this rank's place on its machine. Cores are shared out evenly.
ChosenDevice open_own_device(Team& team, DeviceChoice choice, const NoticeCallback& on_notice);

/// Refuses standard input and pipes, which only one of several ranks could read.
void check_all_can_read(const Team& team, const Request& request);

/// Refuses ranks that were given another run than rank 0, or would round its updates differently.
void check_agreement(const Job& job);

}  // namespace whelp

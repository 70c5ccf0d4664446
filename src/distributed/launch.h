#pragma once

#include "distributed/process_group.h"
#include "whelp/ranks.h"

namespace whelp {

/// As the environment tells it, without joining anything.
int launched_rank();

/// The group that a launcher or a parent has made this process a part of; or else one that it starts, or a group of
/// one.
ProcessGroup init_process_group(const LocalRanks& local);

}  // namespace whelp

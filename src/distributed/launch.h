#pragma once

#include "distributed/team.h"
#include "whelp/ranks.h"

namespace whelp {

/// As the environment tells it, without joining anything.
int launched_rank();

/// The team that a launcher or a parent has made this process a part of; or else one that it starts, or a team of one.
Team join_team(const LocalRanks& local);

}  // namespace whelp

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "distributed/transport.h"

// Ranks on one machine, with no launcher: rank 0 starts the others, and is joined to each by sockets.

namespace whelp {

/// What a child finds in its environment.
struct ParentLink {
  int rank = 0;
  int ranks = 0;
  int data_socket = 0;
  int control_socket = 0;
};
std::optional<ParentLink> link_to_parent();

/// Runs this program as each of the ranks from 1 on.
std::unique_ptr<Transport> start_children(int ranks, const std::vector<std::string>& arguments);
std::unique_ptr<Transport> join_parent(const ParentLink& parent);

}  // namespace whelp

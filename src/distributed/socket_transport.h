#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "distributed/transport.h"

// Ranks on one machine, with no launcher: rank 0 starts the others, and is joined to each by sockets.

namespace whelp {

/// What a child finds in its environment.
struct Parentage {
  int rank = 0;
  int ranks = 0;
  int data_socket = 0;
  int control_socket = 0;
};
std::optional<Parentage> parentage();

/// Runs this program as each of the ranks from 1 on.
std::unique_ptr<Transport> start_children(int ranks, const std::vector<std::string>& arguments);
std::unique_ptr<Transport> join_parent(const Parentage& parent);

}  // namespace whelp

#pragma once

#include <memory>
#include <optional>

#include "distributed/transport.h"

namespace whelp {

/// What mpirun or srun says in the environment.
struct MpiLaunch {
  int rank = 0;
  int ranks = 1;
  /// Which of the two binary interfaces to look for first.
  bool prefers_mpich = false;
};
/// Nothing if no launcher started this process, or WHELP_MPI is "off".
std::optional<MpiLaunch> mpi_launch();

/// Loads MPI and starts it, unless the program has. It then lasts as long as the process.
std::unique_ptr<Transport> join_through_mpi(const MpiLaunch& launch);

}  // namespace whelp

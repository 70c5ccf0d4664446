#include "distributed/mpi_library.h"

#include "core/system.h"
#include "whelp/error.h"

namespace whelp {

MpiLibrary::MpiLibrary(const std::string& file) {
  const auto load = [&]<typename Symbol>(Symbol& symbol, const char* name) {
    symbol = reinterpret_cast<Symbol>(load_symbol(file, name));
  };
  load(initialized, "MPI_Initialized");
  load(init_thread, "MPI_Init_thread");
  load(query_thread, "MPI_Query_thread");
  load(finalized, "MPI_Finalized");
  load(finalize, "MPI_Finalize");
  load(comm_dup, "MPI_Comm_dup");
  load(comm_set_errhandler, "MPI_Comm_set_errhandler");
  load(comm_rank, "MPI_Comm_rank");
  load(comm_size, "MPI_Comm_size");
  load(iallreduce, "MPI_Iallreduce");
  load(isend, "MPI_Isend");
  load(iprobe, "MPI_Iprobe");
  load(recv, "MPI_Recv");
  load(test, "MPI_Test");

  try {
    load(world, "ompi_mpi_comm_world");
  } catch (const Error&) {
    return;
  }
  load(bytes, "ompi_mpi_byte");
  load(floats, "ompi_mpi_float");
  load(doubles, "ompi_mpi_double");
  load(sum, "ompi_mpi_op_sum");
  load(errors_return, "ompi_mpi_errors_return");
  in_place = 1;
  any_source = -1;
}

}  // namespace whelp
